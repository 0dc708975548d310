import re

import pytest
from support.processes import command
from typer.testing import CliRunner

from xcompat.cli.app import build_app

NAMES = [each.callback.__name__ for each in build_app().registered_commands]


def test_help_is_a_command_and_cuts_no_summary():
    text = command("help").stdout
    summaries = re.findall(rf"^  (?:{'|'.join(NAMES)})  +(.*)", text, re.MULTILINE)
    assert len(summaries) == len(NAMES) and not any(each.endswith("...") for each in summaries)
    assert "XCOMPAT_DISABLE" in text and "docs" in text
    assert "--refresh" in command("help", "probe").stdout


@pytest.mark.parametrize("name", NAMES)
def test_help_shows_no_python_types(name):
    done = CliRunner().invoke(build_app(), [name, "--help"])
    assert done.exit_code == 0 and not re.search(r"<[a-z]|\[\[|[{}]", done.stdout)
