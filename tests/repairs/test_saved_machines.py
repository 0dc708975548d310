"""Saved machines, from detection through the search for repairs to the policy."""

import json
import subprocess
import sys
from fnmatch import fnmatchcase

import pytest
from support.faults import CONV, Fault, broken
from support.machines import NAMES, SimulatedStack, facts_of, faults_of, read

from xcompat.detection import classify
from xcompat.policy.decide import decide
from xcompat.policy.model import Policy
from xcompat.probing.results import Report
from xcompat.records import from_json

RECONSTRUCTED = [name for name in NAMES if "faults" in read(name)]


def test_the_reconstructed_machines_say_so():
    assert all(read(name)["origin"].startswith("Reconstructed") for name in RECONSTRUCTED)
    assert sum(read(name)["thread_fix_confirmed"] for name in RECONSTRUCTED) >= 15


@pytest.mark.parametrize("name", RECONSTRUCTED)
def test_a_reconstructed_machine_gets_its_fix_and_nothing_else(name):
    expected = read(name)["expected"]
    report = SimulatedStack(facts_of(name), faults_of(name)).report()
    policy = decide(report)
    assert [repair.id for repair in policy.repairs] == expected.get("repairs", [])
    variables = {name: value for name, value in report.setup.variables.items() if "USER_DB" not in name}
    assert variables == expected.get("variables", {})

    routes = expected.get("routes", {})
    wanted = {
        (result.op, route)
        for result in report.final_results
        for pattern, route in routes.items()
        if fnmatchcase(result.op, pattern)
    }
    assert {(each.op, next(iter(each.routes), None)) for each in policy.decisions} == wanted
    if policy.stranded:
        assert report.environment.findings, "a machine that cannot be mended must be told why"
    else:
        assert {flag.name: flag.value for flag in policy.flags} == expected.get("flags", {})


@pytest.mark.parametrize("name", RECONSTRUCTED)
def test_the_few_cases_before_an_app_starts_find_the_same_repairs_and_flags(name):
    expected = read(name)["expected"]
    policy = decide(SimulatedStack(facts_of(name), faults_of(name)).report(for_an_app=True))
    assert [repair.id for repair in policy.repairs] == expected.get("repairs", [])
    assert policy.stranded or {flag.name: flag.value for flag in policy.flags} == expected.get("flags", {})


def remedies(policy):
    decisions = [each for each in policy.decisions if each.source == "probe"]
    return [(each.device, each.op, each.dtype, each.routes[:1]) for each in decisions], policy.repairs


def check_a_recorded_machine(data):
    report = from_json(Report, data)
    machine = classify(report.environment.facts, report.environment.view)
    assert machine.runtime == report.environment.runtime
    assert remedies(decide(report)) == remedies(from_json(Policy, data["policy"]))


def test_probes_json_serves_as_a_fixture(tmp_path):
    """It checks a new recording, then any that were dropped into the folder."""
    command = [sys.executable, "-m", "xcompat", "probe", "--device", "cpu", "--json"]
    new = json.loads(subprocess.check_output(command, env=broken(tmp_path, Fault(CONV, "raise"))))
    for data in (new, *(data for data in map(read, NAMES) if "policy" in data)):
        check_a_recorded_machine(data)
    del new["policy"]["decisions"][0]
    with pytest.raises(AssertionError):
        check_a_recorded_machine(new)
