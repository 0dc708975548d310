"""The panel's script in headless Chromium, against a host of our own."""

import shutil

import pytest
from support import rigs
from support.hosting import GPU_ERROR, MARKUP, hosted, right_sum

pytestmark = pytest.mark.rig


@pytest.fixture
def page(monkeypatch):
    monkeypatch.syspath_prepend(rigs.folder("browser"))
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()
        page.set_default_timeout(120_000)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert errors == []


def test_each_button_does_what_it_says(page, tmp_path):
    def press(label):
        page.get_by_role("button", name=label, exact=True).click()

    def see(words, where="aside"):
        page.locator(where).get_by_text(words).first.wait_for()

    with hosted(tmp_path) as host:
        page.goto(f"http://127.0.0.1:{host.port}/index.html")
        host.run("Decode")
        see("That image may be black", "#toasts")
        page.reload()
        press("xcompat")
        see("You are protected.")
        see("flash attention crashes")
        assert page.locator("#toasts li").count() == 0

        press("Check my next image")
        press("Run it now")
        see("The check mended a fault")
        assert host.run("Decode", "another prompt") == right_sum()
        press("Forget")
        see("Forgotten")

        host.run("Fail", f"{GPU_ERROR} {MARKUP} `{MARKUP}`")
        page.locator(".bad summary").click()
        see(MARKUP)
        assert (page.locator("img").count(), page.title()) == (0, "")

        press("Copy report")
        see("Report copied", "#toasts")
        assert page.evaluate("navigator.clipboard.readText()").startswith("# xcompat report")
        page.evaluate("delete Navigator.prototype.clipboard")
        press("Copy report")
        assert page.locator("textarea").input_value().startswith("# xcompat report")

        press("Test again")
        page.locator("progress[max]").wait_for()
        see("The tests have run again")
    see("The app does not answer")
