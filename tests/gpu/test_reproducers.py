"""The report's scripts fail on a really broken cuDNN, and pass on a sound one."""

import json
import signal

import pytest
from support.scripts import outcomes

pytestmark = pytest.mark.gpu


def reproducers(rig, stack):
    return json.loads(rig.python(stack, "-m", "xcompat", "report", "--json").stdout)["reproducers"]


@pytest.mark.parametrize(
    ("stack", "op", "code", "words"),
    [
        ("12=abort", "conv_transpose2d", -signal.SIGABRT, "descriptor type: 12"),
        ("no-nvrtc-builtins", "sdpa", 1, "cudnn"),
    ],
)
def test_scripts_fail_on_their_stack_alone(rig, stacks, stack, op, code, words):
    found = reproducers(rig, stack)
    assert op in {each["result"]["op"] for each in found}
    scripts = [each["script"] for each in found]
    faulty, sound = rig.together(
        lambda: outcomes(scripts, stacks.environment(stack)),
        lambda: outcomes(scripts, stacks.environment("healthy")),
    )
    for each, there, elsewhere in zip(found, faulty, sound, strict=True):
        print(each["script"], there[1][-2000:], elsewhere[1][-2000:], sep="\n---\n")
        assert there[0] != 0
        if each["result"]["op"] == op:
            assert there[0] == code
            assert words in there[1].lower()
        assert (elsewhere[0], elsewhere[1].splitlines()[-1]) == (0, "ok")
