"""The panel's state when parts of it fail, on planted, synthetic reports."""

import sys
import types

import pytest
from support.reports import CPU, plant, report

import xcompat
from xcompat import progress
from xcompat.calls import Call
from xcompat.checking.outcome import CheckResult
from xcompat.errors import UsageError
from xcompat.panel import comfyui, sentences
from xcompat.panel.report import report_text
from xcompat.panel.state import Panel
from xcompat.pipeline import assessment
from xcompat.pipeline.configure import in_force
from xcompat.probing.results import CheckFinding


@pytest.fixture
def panel(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(progress, "listeners", [])
    return Panel(lambda: None)


@pytest.fixture
def protected(panel):
    import torch  # noqa: F401

    plant(report({}, (CPU,)))
    made = xcompat.configure(strict=True)
    yield made
    made.undo()


def test_a_check_that_cannot_start_lets_the_prompt_run(panel, protected):
    panel.arm()
    ran = []
    with panel.prompt(lambda: 1 / 0):
        ran.append(True)
    view = panel.view()
    assert (ran, view["activity"]) == ([True], "idle")
    assert [each["title"] for each in view["notices"]] == ["The check could not finish"]


def test_a_prompts_own_error_comes_out_and_ends_the_check(panel, protected):
    panel.arm()
    with pytest.raises(KeyError), panel.prompt(lambda: None):
        with pytest.raises(UsageError, match="Wait until it ends"):
            panel.test_again()
        raise KeyError
    assert panel.view()["activity"] == "idle"
    assert [each.title for each in panel.notices().values()] == ["The check had nothing to compare"]


def test_the_first_spoiled_node_is_named_until_an_image_is_whole(panel):
    with panel.prompt(lambda: None):
        for node, spoiled in (("Empty", False), ("Sampler", True), ("Decode", True), ("Other", False)):
            panel.saw_output(node, lambda spoiled=spoiled: spoiled)
    (notice,) = panel.notices().values()
    assert notice.lines[0].startswith("Sampler gave")
    with panel.prompt(lambda: None):
        panel.saw_output("Decode", lambda: False)
    assert panel.notices() == {}


def test_a_probe_during_a_prompt_shows_its_progress(panel):
    with panel.prompt(lambda: None):
        narrator = progress.Narrator("Testing.")
        narrator.step("Testing attention", 3, 9)
        assert panel.view()["step"] == {"stage": "Testing attention", "done": 3, "total": 9}
        narrator.finish()
        assert panel.view()["step"] is None


def test_switched_off_it_says_so_and_starts_nothing(panel, monkeypatch):
    monkeypatch.setenv("XCOMPAT_DISABLE", "1")
    standing = panel.view()["standing"]
    assert (standing["headline"], "XCOMPAT_DISABLE" in standing["detail"]) == ("You are not protected.", True)
    assert "Switched off" in report_text(in_force(), [])
    for action in (panel.arm, panel.test_again):
        with pytest.raises(UsageError):
            action()


def test_an_app_that_has_changed_loses_the_panel_and_keeps_its_protection(protected, monkeypatch, capsys):
    monkeypatch.setattr(comfyui, "_attached", False)
    monkeypatch.setitem(sys.modules, "server", types.ModuleType("server"))
    assert comfyui.attach() is None
    assert "the panel could not start" in capsys.readouterr().err
    assert in_force().standing.headline == "You are protected."


@pytest.mark.parametrize(
    ("kind", "mended", "is_protected"),
    [("wrong", True, True), ("wrong", False, False), ("overflow", False, True)],
)
def test_a_fault_that_a_check_could_not_mend_changes_the_headline(protected, kind, mended, is_protected):
    finding = CheckFinding(
        kind,
        "conv2d",
        "",
        Call("conv2d", "aten::_convolution", "float16", {}),
        "A synthetic finding.",
        mended=mended,
    )
    standing = sentences.after_a_check(protected.standing, [finding])
    assert (standing.headline == "You are protected.") == is_protected
    assert sentences.checked(CheckResult(1, 1, [finding])).tone == ("good" if mended else "bad")


def test_testing_again_asks_as_the_app_first_did(panel, monkeypatch):
    """The planted report stands in for the new probe."""
    plant(report({}, (CPU,)))
    first = xcompat.configure(routes={"topk": "decomposed"}, strict=True)
    resolve, refreshes = assessment.resolve, []

    def from_the_store(request, refresh, *others, **options):
        refreshes.append((request.stack, refresh))
        return resolve(first._request, False, *others, **options)

    monkeypatch.setattr(assessment, "resolve", from_the_store)
    monkeypatch.setenv("CUDA_MODULE_LOADING", "EAGER")  # As an app does after xcompat has started.
    panel._test()
    again = in_force()
    again.undo()
    assert [each.title for each in panel.notices().values()] == ["The tests have run again"]
    assert refreshes == [(first.stack, True)] and again is not first
    assert again._request.arguments == {"routes": {"topk": "decomposed"}}
