"""Log records, the progress callback and `works`, on planted, synthetic reports."""

import sys

import pytest
import torch
from support.launching import SOURCE, run
from support.reports import CPU, plant, report

from xcompat import XcompatWarning, configure
from xcompat.pipeline import probe_run
from xcompat.routing import install

BROKEN_FLASH = report({"sdpa flash": "crash"}, (CPU,))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def _short_probe(monkeypatch):
    def run(self, *_):
        for done in (1, 2):
            self._progress.step("Testing attention", done, 2)
        return BROKEN_FLASH

    monkeypatch.setattr(probe_run.ProbeRun, "run", run)


@pytest.mark.parametrize("quiet", [False, True])
def test_a_handler_gets_the_changes_and_the_summary(quiet, caplog, capsys):
    plant(BROKEN_FLASH)
    with caplog.at_level("INFO", "xcompat"):
        made = configure(quiet=quiet)
    (fault,) = (each for each in caplog.records if "flash attention crashes" in each.getMessage())
    assert (fault.name, fault.levelname) == ("xcompat", "INFO" if quiet else "WARNING")
    assert caplog.messages[-1] == f"xcompat: {made.summary()}"
    assert capsys.readouterr().err.count("flash attention crashes") == (not quiet)
    assert (made.works("sdpa", "flash", torch.float32), made.works("sdpa", "math", "fp32")) == (False, True)


@pytest.mark.parametrize(
    "setup",
    [
        "pass",
        "import logging",
        "import logging; logging.basicConfig()",
        "import logging; logging.basicConfig(level='INFO', stream=sys.stdout)",
        "import logging; logging.basicConfig(level='INFO', filename='app.log')",
        "import logging, rich.logging; logging.basicConfig(level='INFO', handlers=[rich.logging.RichHandler()])",
        "import logging; logging.basicConfig(level='INFO'); logging.getLogger('xcompat').propagate = False",
    ],
)
def test_a_line_shows_once_however_the_app_logs(setup):
    code = f"import sys; sys.path[0] = {SOURCE!r}; {setup}; from xcompat import text"
    code += "; text.say('news %s'); text.say('fault', text.WARNING); sys.exit('logging' in sys.modules)"
    done = run(sys.executable, "-c", code, env={"PYTHONNOUSERSITE": "1"})
    shown = done.stdout + done.stderr
    assert (shown.count("xcompat: news %s"), shown.count("xcompat: fault")) == (1, 1), shown
    assert done.returncode == (setup != "pass")


@pytest.mark.usefixtures("_short_probe")
def test_the_callback_hears_a_quiet_probe(capsys):
    heard = []
    configure(quiet=True, progress=lambda *step: heard.append(step))
    assert heard == [("Testing attention", 1, 2), ("Testing attention", 2, 2)]
    assert capsys.readouterr().err == ""
    with pytest.raises(ValueError, match="must be a function"):
        configure(progress=True)


@pytest.mark.usefixtures("_short_probe")
def test_a_failing_callback_costs_no_protection(capsys):
    made = configure(progress=lambda: None)
    assert made.standing.headline == "You are protected."
    assert capsys.readouterr().err.count("progress callback failed") == 1


def test_routes_that_could_not_be_installed_protect_nobody(monkeypatch):
    plant(BROKEN_FLASH)
    monkeypatch.setattr(install.Installation, "__init__", lambda *_, **__: 1 / 0)
    with pytest.warns(XcompatWarning):
        assert configure().account()[0].startswith("You are not protected.")
