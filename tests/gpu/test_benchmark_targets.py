"""How the benchmark judges its figures. These need no card."""

import importlib

import pytest

importlib.import_module("support.stacks")  # It puts the benchmarks on the path.

from benchmarks.cells import Cell, Key  # noqa: E402
from benchmarks.targets import judge  # noqa: E402

MIB = 1 << 20


@pytest.mark.parametrize(
    ("ours", "rival", "met"),
    [
        (Cell([1.01], 100 * MIB), Cell([1.0], 100 * MIB), True),
        (Cell([1.03], 100 * MIB), Cell([1.0], 100 * MIB), False),
        (Cell([0.5], 110 * MIB), Cell([1.0], 100 * MIB), False),
        (Cell([1.0, 1.5, 2.0]), Cell([1.0, 1.2, 2.0]), True),
        (Cell(failure="dies"), Cell([1.0]), False),
        (Cell([2.0], cut="9 of 200"), Cell([1.0]), False),
        (Cell([2.0], cut="9 of 200"), Cell([3.0]), None),
        (Cell([1.0]), Cell([2.0], cut="9 of 200"), True),
        (Cell([3.0]), Cell([2.0], cut="9 of 200"), None),
    ],
)
def test_xcompat_is_held_to_the_best_policy_that_survives(ours, rival, met):
    row = {"xcompat": ours, "cudnn-off": rival, "comfy-priority": Cell([0.1], failure="raises")}
    cells = {Key("12=abort", "text-encoder", policy): cell for policy, cell in row.items()}
    assert [verdict.met for verdict in judge(cells, {})] == [met]


@pytest.mark.parametrize(
    ("stack", "base", "seconds", "peak", "met"),
    [
        ("no-libraries", Key("healthy", "image-attention", "stock"), 1.49, 120, [True, True]),
        ("no-libraries", Key("healthy", "image-attention", "stock"), 1.51, 130, [False, False]),
        (
            "no-libraries-no-triton",
            Key("no-libraries-no-triton", "image-attention", "sliced"),
            1.04,
            101,
            [True, False],
        ),
        (
            "no-libraries-no-triton",
            Key("no-libraries-no-triton", "image-attention", "sliced"),
            1.06,
            99,
            [False, True],
        ),
    ],
)
def test_a_card_without_libraries_is_held_to_a_time_and_a_memory(stack, base, seconds, peak, met):
    cells = {base: Cell([1.0], 100), Key(stack, "image-attention", "xcompat"): Cell([seconds], peak)}
    assert [verdict.met for verdict in judge(cells, {})] == met
