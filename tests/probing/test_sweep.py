"""Which cases a sweep runs and what it infers, against a scripted stand-in for the worker."""

from dataclasses import replace

import pytest
from support.reports import NVIDIA

from xcompat.ops import DTYPES, OPS
from xcompat.probing import slowness
from xcompat.probing.results import Descriptor, Reading, Result
from xcompat.probing.sweep import DeviceSweep
from xcompat.probing.tasks import CaseReply, Race, RaceReply, Timing

CONV = ["conv1d", "conv2d", "conv3d"]
CRASH = CaseReply("crash", "aborted", ended=True)
KILLED = CaseReply("inconclusive", "killed", ended=True)
WRONG = CaseReply("wrong", "off")


class Scripted:
    """`script(op, dtype, route)` gives a case's reply, or None for a right result."""

    timeout = 30

    def __init__(self, script, background=lambda *_: None):
        self._script, self._background, self.ran, self.raced = script, background, [], []

    def use(self, device):
        pass

    def _answer(self, task, script):
        if isinstance(task, Race):
            self.raced.append(task.call.op)
            return RaceReply()
        subject = task.call.op, task.call.dtype, task.route
        self.ran.append(subject)
        return script(*subject) or CaseReply(taken="cudnn")

    def run(self, task, timeout=None):
        return self._answer(task, self._script)

    def begin(self, task):
        return task

    def collect(self, task):
        return task and self._answer(task, self._background)


def sweep(script, ops=CONV, **options):
    worker = script if isinstance(script, Scripted) else Scripted(script)
    found = DeviceSweep(worker, NVIDIA, ops, **options).run()
    return {(each.op, each.dtype, each.route): each for each in found}, worker


def having(status, found):
    return {key for key, result in found.items() if result.status == status}


def test_a_dead_family_costs_three_deaths():
    found, worker = sweep(lambda op, dtype, route: route == "cudnn" and CRASH)
    assert having("crash", found) == {(op, dtype, "cudnn") for op in CONV for dtype in DTYPES}
    assert sum(route == "cudnn" for *_, route in worker.ran) == 3
    assert found["conv3d", "float32", "conv2d_slices"].status == "unsupported"


@pytest.mark.parametrize("limit", [*DTYPES, *CONV])
def test_a_fault_in_one_dtype_or_dimension_condemns_nothing_else(limit):
    found, _ = sweep(lambda op, dtype, route: route == "cudnn" and limit in (op, dtype) and CRASH)
    assert having("crash", found) == {key for key in found if key[2] == "cudnn" and limit in key}


def test_a_flaky_kernel_is_avoided_by_the_ops_that_passed_by_luck():
    class Flaky(Scripted):
        def run(self, task, timeout=None):
            reply = super().run(task)
            strikes = getattr(task, "route", None) == "cudnn" and (task.call.op == "conv1d" or task.runs > 10)
            return task.failed(WRONG) if strikes else reply

    found, _ = sweep(Flaky(lambda *_: None))
    assert having("wrong", found) == {(op, dtype, "cudnn") for op in CONV for dtype in DTYPES}
    assert found["conv3d", "float32", "conv2d_slices"].status == "unsupported"


def test_a_dtype_that_the_library_lacks_is_not_said_to_crash():
    found, _ = sweep(
        lambda op, dtype, route: (
            route == "cudnn" and (CRASH if dtype == "float32" else CaseReply("unsupported"))
        )
    )
    assert having("crash", found) == {(op, "float32", "cudnn") for op in CONV}


def test_a_wait_is_kept_with_the_verdicts_that_are_inferred_from_it():
    hang = CaseReply("hang", reading=Reading("silence", 7.0), ended=True)
    found, _ = sweep(lambda op, dtype, route: route == "cudnn" and hang)
    waits = {(found[key].inferred, found[key].reading) for key in having("hang", found)}
    assert waits == {(False, hang.reading), (True, hang.reading)}


def test_killed_workers_condemn_nothing():
    found, _ = sweep(lambda op, dtype, route: route == "cudnn" and (CRASH if op == "conv3d" else KILLED))
    assert not any(found[key].inferred for key in having("crash", found))


def test_a_fatal_descriptor_is_confirmed_once_and_spares_the_other_ops():
    needy = ("conv_transpose", "conv_backward_data")
    found, worker = sweep(
        lambda op, dtype, route: route == "cudnn" and OPS[op].kind in needy and CRASH,
        [op for op in OPS if op.startswith("conv")],
        census=[Descriptor("cudnn-backend", "convolution backward-data", "crash", 12, needy)],
    )
    assert {OPS[op].kind for op, *_ in having("crash", found)} == set(needy)
    assert sum(OPS[op].kind in needy and route == "cudnn" for op, _, route in worker.ran) == 1


def test_a_fatal_descriptor_that_torch_does_without_condemns_nothing():
    found, _ = sweep(lambda *_: None, census=[Descriptor("cudnn-backend", "engine", "crash", 2, ("conv",))])
    assert having("ok", found) == set(found)


def test_stops_when_a_start_makes_no_progress():
    found, worker = sweep(lambda *_: replace(CRASH, at_start=True), OPS)
    assert len(worker.ran) == 2
    assert having("crash", found) == set(found)


def test_one_failed_start_is_chance():
    replies = iter([replace(CRASH, at_start=True)])
    found, _ = sweep(lambda *_: next(replies, None))
    assert having("ok", found) == set(found)


def test_stops_when_every_kernel_dies():
    found, worker = sweep(lambda *_: CRASH, OPS)
    assert len(worker.ran) == 12 and not having("ok", found)


def test_last_resorts_are_tried_only_where_nothing_else_works():
    found, _ = sweep(
        lambda op, dtype, route: (op, dtype) == ("conv1d", "float16") and route != "cpu" and WRONG
    )
    assert [key for key in found if key[2] == "cpu"] == [("conv1d", "float16", "cpu")]


def test_triton_is_tried_only_where_no_better_route_works_or_in_a_full_probe():
    def tried(*broken, **options):
        def script(op, dtype, route):
            return (op, dtype) == ("sdpa", "float16") and route in broken and CaseReply("unsupported")

        _, worker = sweep(Scripted(script, script), [*CONV, "sdpa"], **options)
        return {key[:2] for key in worker.ran if key[2] == "triton"}

    assert tried() == tried("cudnn", "flash") == set()
    assert tried("cudnn", "flash", "efficient") == {("sdpa", "float16")}
    assert len(tried(full=True)) == 3 * (len(CONV) + 1)


def test_a_backward_pass_shares_its_forwards_fault():
    found, worker = sweep(lambda op, dtype, route: route == "flash" and CRASH, ["sdpa", "sdpa_backward"])
    assert found["sdpa_backward", "float16", "flash"].status == "crash"
    assert ("sdpa_backward", "float16", "flash") not in worker.ran


@pytest.mark.parametrize(("early", "status"), [(WRONG, "wrong"), (CaseReply("error", ""), "ok")])
def test_a_background_result_counts_against_a_kernel_only_if_its_values_were_wrong(early, status):
    found, _ = sweep(Scripted(lambda *_: None, lambda *_: early), ["sdpa"])
    assert found["sdpa", "float16", "cudnn"].status == status


def test_earlier_verdicts_stand_and_open_ones_are_tried_again():
    known = [
        Result("conv2d", "cudnn", "float32", "hang", "cuda:0"),
        Result("conv2d", "cudnn", "float16", "inconclusive", "cuda:0"),
        Result("conv2d", "cudnn", "bfloat16", "ok", "cuda:0"),
    ]
    found, worker = sweep(lambda *_: None, ["conv2d"], known=known)
    assert [found["conv2d", dtype, "cudnn"].status for dtype in DTYPES] == ["hang", "ok", "ok"]
    assert ("conv2d", "float32", "cudnn") not in worker.ran
    assert len(worker.raced) == 2, "an earlier 'ok' may have been stored before it was timed"


def test_a_late_fault_in_a_flaky_kernel_casts_doubt_on_the_ops_that_passed_earlier():
    class Flaky(Scripted):
        def run(self, task, timeout=None):
            strikes = getattr(task, "route", None) == "cudnn" and (task.call.op == "conv3d" or task.runs > 10)
            return task.failed(WRONG) if strikes else super().run(task)

    first, then = ({(op, "float16")} for op in ("conv2d", "conv3d"))
    known = DeviceSweep(Flaky(lambda *_: None), NVIDIA, CONV).run(first)
    assert {each.status for each in known} == {"ok"}
    found = DeviceSweep(Flaky(lambda *_: None), NVIDIA, CONV, known=known).run(then)
    assert {each.op for each in found if each.status == "wrong"} >= {"conv2d", "conv3d"}
    assert ("conv2d", "matmul") in {(each.op, each.route) for each in found}


@pytest.mark.parametrize(
    ("strikes", "reply", "only"),
    [
        (lambda head, task: head == 512, WRONG, ("heads over 256",)),
        (lambda head, task: head == 512, CRASH, ("heads over 256",)),
        (lambda head, task: "attn_mask" in task.call.tensors, WRONG, ("masked calls",)),
        (lambda head, task: head == 160, WRONG, ("causal calls", "heads of 129 to 256")),
        (lambda head, task: "attn_mask" in task.call.tensors, CRASH, ()),
        (lambda head, task: head in (40, 512), WRONG, ()),
        (lambda head, task: head == 512 or task.runs > 10, WRONG, ()),
    ],
    ids=[
        "large heads",
        "a last death",
        "masks",
        "either trait",
        "an early death",
        "a plain call too",
        "flaky",
    ],
)
def test_a_fault_keeps_to_the_traits_that_explain_it(strikes, reply, only):
    class Picky(Scripted):
        def run(self, task, timeout=None):
            is_flash = getattr(task, "route", None) == "flash"
            return (
                reply
                if is_flash and strikes(task.call.tensors["query"].shape[-1], task)
                else super().run(task)
            )

    found, _ = sweep(Picky(lambda *_: None), ["sdpa", "sdpa_backward"])
    assert {(found[key].status, found[key].only) for key in found if key[2] == "flash"} == {
        (reply.status, only)
    }


def _times(steady=1e-4, new_shape=(), peak=0):
    return Timing(tuple(steady) if isinstance(steady, list) else (steady,), peak, new_shape=tuple(new_shape))


@pytest.mark.parametrize(
    ("library", "other", "loses"),
    [
        (_times(0.05), _times(0.004), True),
        (_times(0.05), _times(0.006), False),
        (_times(0.001), _times(1e-5), False),
        (_times([9.0, 1e-4, 1e-4]), _times(), False),
        (_times(new_shape=[3.0, 3.0]), _times(new_shape=[0.01, 0.01]), True),
        (_times(new_shape=[3.0, 0.01]), _times(new_shape=[0.01, 0.01]), False),
        (_times(peak=1 << 30), _times(peak=1 << 20), True),
    ],
    ids=["ruinous", "under ten times", "under the floor", "one stall", "each shape", "one compile", "hungry"],
)
def test_what_counts_as_slow(library, other, loses):
    floors = {"steady": 0.002, "new_shape": 0.04, "peak": 256 << 20}
    assert list(slowness.ruinous({"cudnn": library, "native": other}, floors, "conv2d")) == ["cudnn"] * loses


class Racing:
    """Gives the races in turn, each as the library's and the other route's readings of new shapes."""

    timeout = 30

    def __init__(self, races):
        self.races = iter(races)

    def run(self, task, timeout):
        library, other = next(self.races)
        times = {"cudnn": _times(new_shape=library), "native": _times(new_shape=other)}
        return RaceReply(taken="cudnn", times=times)


@pytest.mark.parametrize(
    ("races", "slow"),
    [
        ([([0.05, 0.06], [0.001, 0.002])] * 2, True),
        ([([0.05, 0.09], [0.001, 0.03])] * 6, False),
        ([([0.2, 0.3], [0.001, 0.03])] * 6, True),
        ([([0.2, 0.3], [0.001, 0.03])] * 3 + [([0.005, 0.3], [0.001, 0.03])], False),
    ],
    ids=["calm", "busy", "busy and far too slow", "busy for a while"],
)
def test_a_busy_machine_does_not_make_a_route_slow(races, slow):
    results = {
        ("conv2d", "float32", route): Result("conv2d", route, "float32", "ok", "cuda:0")
        for route in ("cudnn", "native")
    }
    suspect = [CaseReply(taken="cudnn", seconds=1e-4, first_seconds=0.1)]
    worker = Racing(races)
    found = slowness.find(worker, NVIDIA, results, {("conv2d", "float32", "cudnn"): suspect})
    assert list(found) == [("conv2d", "float32", "cudnn")] * slow
    assert [each.reading for each in found.values()] == [Reading("new_shape", races[0][0][0])] * slow
    assert list(worker.races) == []
