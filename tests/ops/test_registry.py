"""The registry, on a copy of the package that a developer has just changed."""

import shutil
from pathlib import Path

import pytest
import torch
from support.processes import python

import xcompat
from xcompat.ops import DTYPES, OPS, OVERLOADS, cases_for, family_name, part_of, private
from xcompat.ops.operation import operation_for
from xcompat.ops.route import Formula
from xcompat.probing.tasks import Case
from xcompat.probing.worker import case
from xcompat.probing.worker.prepared_call import PreparedCall

PROBED = [
    op for op in OPS if all(private.exists(call.function) for call in cases_for(op, DTYPES[0]).values())
]


@pytest.fixture
def package(tmp_path):
    source = Path(xcompat.__file__).parent
    return Path(shutil.copytree(source, tmp_path / "xcompat", ignore=shutil.ignore_patterns("__pycache__")))


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "lacks"),
    [
        (lambda family: (family / "reference.py").unlink(), "reference.py"),
        (lambda family: edit(family / "__init__.py", "FAMILY =", "OTHER ="), "FAMILY in __init__.py"),
        (
            lambda family: edit(family / "operation.py", '"stepwise":', '"steps":'),
            "the route stepwise of rnn",
        ),
        (lambda family: edit(family / "operation.py", '"rnn-layout"', '"rnn-other"'), "rnn-layout"),
        (
            lambda family: edit(family / "__init__.py", "(RECURRENT,)", "()"),
            "an operation for aten::lstm.input",
        ),
        (lambda family: edit(family / "__init__.py", "may_refuse=True,", ""), "rnn-layout in the overloads"),
        (
            lambda family: edit(
                family / "__init__.py", "(RECURRENT,)", '(RECURRENT._replace(functions="aten::gru.input"),)'
            ),
            "a tuple around 'aten::gru.input'",
        ),
    ],
    ids=[
        "a module",
        "its declaration",
        "a route",
        "a guard",
        "its overloads",
        "a cause to intercept",
        "a comma",
    ],
)
def test_an_incomplete_family_is_refused(package, damage, lacks):
    damage(package / "ops" / "rnn")
    code = "import xcompat.ops; from xcompat.ops.operation import operation_types; operation_types('rnn')"
    error = python("-c", code, cwd=package.parent).stderr.splitlines()[-1]
    assert "The op family 'rnn' is incomplete" in error and lacks in error


@pytest.mark.parametrize(
    ("renamed", "twice"), [(["layer_norm", "rms_norm"], "aten::layer_norm"), (["aten::"], "layer_norm")]
)
def test_a_copied_family_is_refused_until_its_ops_and_functions_have_new_names(package, renamed, twice):
    copy = Path(shutil.copytree(package / "ops" / "layer_norm", package / "ops" / "copy"))
    for name in renamed:
        edit(copy / "__init__.py", f'"{name}', f'"new_{name}')
    error = python("-c", "import xcompat.ops", cwd=package.parent).stderr.splitlines()[-1]
    assert f"declare {twice!r} twice" in error


def test_each_declared_function_is_torchs_own():
    """One that torch lacks is passed over in silence, as it must be on an older torch."""
    functions = [each for group in OVERLOADS for each in group.functions if each.startswith("aten::")]
    assert functions and [each for each in functions if not private.exists(each)] == []


def test_a_changed_tolerance_calls_for_a_new_probe_and_keeps_what_was_learned(package):
    def names():
        code = """
from xcompat.store import plans, reports
request = plans.Request(None, {}, ("", b""), 30)
print(request.stack, reports.report_name(request.stack, None), request.inputs())
"""
        return python("-c", code, cwd=package.parent).stdout.split()

    before = names()
    assert names() == before
    edit(package / "ops" / "rnn" / "__init__.py", "tolerance=2.0", "tolerance=3.0")
    assert [old == new for old, new in zip(before, names(), strict=True)] == [True, False, False]


@pytest.mark.parametrize("op", PROBED)
def test_each_case_has_a_definition_that_agrees_with_torch(op):
    for call in cases_for(op, "float32").values():
        prepared = PreparedCall(call)
        part_of(family_name(op), "reference")[call.function](prepared.args)  # It must not defer to torch.
        assert case.run(Case(call, "policy")).status == "ok"


@pytest.mark.parametrize("op", ["batch_norm", "group_norm"])
def test_a_corrupt_route_takes_the_blame_and_not_torchs_kernel(op, monkeypatch):
    call = next(iter(cases_for(op, "float32").values()))
    routes = operation_for(call.function, "cpu").routes
    monkeypatch.setitem(routes, "decomposed", Formula(lambda input, *_: torch.zeros_like(input)))
    monkeypatch.setattr(case, "_kept", {})
    assert [case.run(Case(call, route)).status for route in ("native", "decomposed")] == ["ok", "wrong"]
