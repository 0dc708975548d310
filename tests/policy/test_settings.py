"""xcompat.ini as people save it."""

import contextlib
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xcompat.errors import UsageError
from xcompat.policy.settings import RouteSetting, Settings, from_arguments, load, parse

TEXT = """\
# Réglages
[routes]
conv2d fp16 cuda:1 = native
sdpa = math  ; for now

[guards]
attention-empty = off
[flags]
cudnn.benchmark = yes
cudnn.enabled = stock
"""
EXPECTED = Settings(
    (
        RouteSetting(("conv2d",), "native", "float16", "cuda:1"),
        RouteSetting(("sdpa", "sdpa_backward"), "math"),
    ),
    guards={"attention-empty": False},
    flags={"cudnn.benchmark": True, "cudnn.enabled": None},
)
SAVED = {
    **{
        name: TEXT.encode(name)
        for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
    },
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "CR": TEXT.replace("\n", "\r").encode(),
    "DOS end mark": TEXT.encode() + b"\x1a",
    "capitals": TEXT.upper().encode(),
    "indented": TEXT.replace("\n", " \n\t").encode(),
    "colons": TEXT.replace(" =", ":").encode(),
    "curly quotes": TEXT.replace("native", "\u201cnative\u201d").encode(),
    "pasted from a page": TEXT.replace(" ", "\xa0").replace("math", "ma\u200bth").encode(),
    "full-width signs": TEXT.replace("=", "\uff1d").replace("[", "\uff3b").replace("]", "\uff3d").encode(),
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("form", SAVED)
def test_reads_the_same_however_it_was_saved(form):
    Path("xcompat.ini").write_bytes(SAVED[form])
    assert load() == EXPECTED


def test_the_nearest_file_wins(monkeypatch):
    monkeypatch.setattr("xcompat.store.settings_file.user_folder", lambda kind: Path("user"))
    Path("user").mkdir()
    assert load() == Settings()
    for name, route in {"user/xcompat.ini": "cpu", "xcompat.ini.txt": "math", "xcompat.ini": "flash"}.items():
        Path(name).write_text(f"[routes]\nsdpa = {route}")
        assert load().routes[0].route == route
    Path("my own.ini").write_text(TEXT, encoding="utf-8")
    monkeypatch.setenv("XCOMPAT_SETTINGS", '"my own.ini"')
    assert load() == EXPECTED
    assert load("xcompat.ini").routes[0].route == "flash"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("conv2d = native", "line 1: Write 'name = value' under a heading"),
        ("[route]", "line 1: 'route' is not a section. Did you mean 'routes'?"),
        ("[routes]\r\n\r\nconv2 = native", "line 3: 'conv2' is not an op. Did you mean 'conv2d'?"),
        ("[routes]\nconv2d", "line 2: Write"),
        ("[routes]\nconv2d = flash", "'flash' is not a route of conv2d"),
        ("[routes]\nconv2d int8 = native", "'int8' is not a dtype or a device"),
        ("[routes]\nconv2d fp64 = native", "Did you mean 'fp32'?"),
        ("[routes]\nconv2d fp16, bf16 = native", "Give each its own line"),
        ("[guards]\nattention_empty = off", "Did you mean 'attention-empty'?"),
        ("[repairs]\ngfx-override = perhaps", "'perhaps' is not on or off"),
        ("[flags]\ncudnn = off", "not a flag"),
        ("[options]\nfast = on", "not an option"),
        ("#" * 70_000, "over 64 kB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_place(text, words):
    Path("xcompat.ini").write_bytes(text.encode())
    with pytest.raises(UsageError, match=f"^xcompat.ini.*{re.escape(words)}"):
        load()


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("LSTM", "rnn"),
        ("attention", "sdpa"),
        ("scaled_dot_product_attention", "sdpa"),
        ("conv", "conv2d"),
        ("bmm", "matmul"),
        ("upsample", "interpolate"),
        ("upsample*", "interpolate"),
        ("layernorm", "layer_norm"),
        ("relu", None),
        ("", None),
    ],
)
def test_another_name_for_an_op_leads_to_ours(name, op):
    with pytest.raises(UsageError, match=f"Did you mean '{op}'" if op else "Choose from"):
        from_arguments(routes={name: "stock"})


@pytest.mark.parametrize("path", ["missing.ini", "."])
def test_a_named_file_that_cannot_be_read_is_an_error(path):
    with pytest.raises(UsageError, match="Cannot read the settings file"):
        load(path)


def test_arguments_mean_what_the_file_means():
    assert EXPECTED == from_arguments(  # noqa: SIM300
        routes={"conv2d float16 cuda:1": "native", "sdpa": "math"},
        guards={"attention-empty": False},
        flags={"cudnn.benchmark": True, "cudnn.enabled": None},
    )


@given(st.sampled_from(["routes", "guards", "repairs", "flags", "options"]), st.text("[]*?!-=:#; \nconv2d\0"))
def test_any_text_gives_settings_or_a_clear_error(section, text):
    with contextlib.suppress(UsageError):
        assert isinstance(parse(f"[{section}]\n{text}", "x"), Settings)


def test_the_manuals_example_is_valid():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text(encoding="utf-8")
    example = parse(re.search(r"```ini\n(.*?)```", page, re.DOTALL)[1], "docs")
    assert example.routes and example.guards and example.repairs and example.flags and example.options
