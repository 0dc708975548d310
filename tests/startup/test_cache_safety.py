"""The cache holds no secret, and is used only if it is the user's alone."""

import os
import sys

import pytest

from xcompat.credentials import redacted
from xcompat.store import cache

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX owners and modes")


@pytest.fixture(params=["XCOMPAT_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR"])
def planted(request, tmp_path, monkeypatch):
    """Each of the places for a cache, holding one plan."""
    monkeypatch.delenv("XCOMPAT_CACHE_DIR")
    for name in ("XDG_CACHE_HOME", "TMPDIR", request.param):
        monkeypatch.setenv(name, str(tmp_path / name))
    root = cache.cache_dirs()[-(request.param == "TMPDIR")]
    (root / "plans").mkdir(parents=True)
    (root / "plans" / "x.json").write_text('"planted"')
    for folder in (root, root / "plans"):
        folder.chmod(0o755)
    assert cache.load("plans", "x.json") == "planted"
    return root


@posix
@pytest.mark.parametrize("inside", ["", "plans"])
@pytest.mark.parametrize("fault", ["mode", "owner"])
def test_a_folder_that_is_open_to_others_is_refused_once_and_another_serves(planted, inside, fault, capsys):
    if fault == "mode":
        (planted / inside).chmod(0o757)
    elif os.getuid() == 0:
        os.chown(planted / inside, 12345, 12345)
    else:
        pytest.skip("only root can give a folder away")
    assert (cache.load("plans", "x.json"), cache.files("plans")) == (None, [])
    assert cache.store("plans", "x.json", "ours") and cache.load("plans", "x.json") == "ours"
    assert (planted / "plans" / "x.json").read_text() == '"planted"'
    (line,) = capsys.readouterr().err.splitlines()
    assert f"another user owns or may write to {planted / inside}" in line


@posix
def test_what_lies_inside_a_closed_folder_is_out_of_reach(planted):
    planted.chmod(0o700)
    (planted / "plans").chmod(0o777)
    assert cache.load("plans", "x.json") == "planted"


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        ("HF_TOKEN=abc next", "HF_TOKEN=SECRET next"),
        ("{'AWS_SECRET_ACCESS_KEY': 'a b'}", "{'AWS_SECRET_ACCESS_KEY': SECRET}"),
        ("password: abc", "password: SECRET"),
        ("Authorization: Bearer abc", "Authorization: Bearer SECRET"),
        ("main.py --api-key abc --fast", "main.py --api-key SECRET --fast"),
        ("https://al:p@ss@example.org/a?token=abc&b=1", "https://SECRET@example.org/a?token=SECRET&b=1"),
        ("denied for hf_AbCdEfGhIjKlMnOpQrStUv", "denied for SECRET"),
        ("denied for known-from-here", "denied for SECRET"),
    ],
)
def test_a_secret_is_not_stored(text, clean, monkeypatch):
    monkeypatch.setenv("CIVITAI_API_KEY", "known-from-here")
    cache.store("reports", "x.json", {"stderr": [text], "variables": {"NVIDIA_API_KEY": "x"}})
    assert cache.load("reports", "x.json") == {"stderr": [clean], "variables": {"NVIDIA_API_KEY": "SECRET"}}


def test_look_alikes_are_kept(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "decomposed")
    monkeypatch.setenv("TOKEN_DIR", os.path.abspath("/opt/rocm"))
    texts = [
        "key: 2x8, query 2x8",
        "attention-padded-keys: 0.3",
        "hf_hub_download_with_retries",
        "max_tokens=77",
    ]
    value = {
        "key": texts,
        "route": "decomposed",
        "TOKENIZERS_PARALLELISM": "false",
        "LD_LIBRARY_PATH": "/opt/rocm/lib",
    }
    assert redacted(value) == value
