"""What a first start costs on a simulated Radeon. All is real but the worker, which answers from a script."""

import contextlib
import sys
from dataclasses import replace

import pytest
from support.machines import Fault, SimulatedStack, facts_of

import xcompat
from xcompat.detection.model import Gpu
from xcompat.ops import OPS
from xcompat.ops.attention.cases import attention_call
from xcompat.pipeline import on_demand, probe_run
from xcompat.pipeline.assessment import assess
from xcompat.probing.setups import Setup
from xcompat.progress import Progress
from xcompat.routing import on_demand as routing

RX_7900, RX_7800 = (
    Gpu("Radeon RX 7900 XTX", "gfx1100", 24 << 30),
    Gpu("Radeon RX 7800 XT", "gfx1101", 16 << 30),
)
IGPU, DEAD_IGPU = Gpu("AMD Radeon Graphics", "gfx1036", 1 << 29), Fault("crash", architecture="gfx1036")
SDXL = ("layer_norm", "linear", "sdpa", "matmul", "conv2d", "group_norm", "interpolate")
FAST = {"MIOPEN_FIND_MODE": "FAST"}
SLOW_MIOPEN = Fault("slow", ("conv*",), ("miopen",))
LARGE_HEADS = Fault("wrong", ("sdpa*",), ("flash", "efficient"), wider_than=256)


class App:
    """Asks for each op's rule, as the router does at its first call."""

    def __init__(self):
        with pytest.MonkeyPatch.context() as early:
            early.delitem(sys.modules, "torch")
            self.made = xcompat.configure(strict=True)
            self.made.undo()
        self._rules = routing.GrowingRules(self.made.policy, self.made._examine)

    def uses(self, *ops, dtype="float16"):
        return [self._rules.rule("cuda:0", op, dtype, None) for op in ops]

    def attends(self, head):
        return self._rules.rule("cuda:0", "sdpa", "float16", attention_call("float16", (1, 8, 4096, head)))


@pytest.fixture
def radeon(monkeypatch, tmp_path):
    def build(*faults, card=RX_7900, torch="2.13.0+rocm7.2"):
        facts = facts_of("miopen-igemm-wrong")
        build = replace(facts.torch, version=torch, hip="7.2.0", architectures=("gfx1100", "gfx1101"))
        facts = replace(facts, torch=build, hip=replace(facts.hip, gpus=(card, IGPU)))
        stack = SimulatedStack(facts, (DEAD_IGPU, *faults))
        for module in (probe_run, on_demand):
            monkeypatch.setattr(module, "TorchWorker", stack.worker)
        monkeypatch.setattr(probe_run.detection, "collect", lambda: facts)
        monkeypatch.setattr(probe_run, "Supervisor", lambda *_, **__: contextlib.nullcontext())
        monkeypatch.setattr(probe_run.census, "take_census", lambda *_: ())
        monkeypatch.setattr(probe_run, "reject_another_stack", lambda view: None)
        return stack

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(on_demand, "_IDLE_SECONDS", 0)
    return build


def on_miopen(stack):
    """A check of the whole policy, and a rewritten convolution, may reach it too."""
    elsewhere = ("native", "matmul")
    return [call for call, route, _ in stack.ran if call.op.startswith("conv") and route not in elsewhere]


def test_a_healthy_card_beside_an_igpu_is_tested_briefly_and_once(radeon):
    stack, app = radeon(), App()
    assert not any(rule.decided for rule in app.uses(*SDXL))
    print(len(stack.ran), "cases and races,", len(on_miopen(stack)), "on MIOpen")
    assert len(stack.ran) <= 120 and len(on_miopen(stack)) <= 30
    assert {(call.device, OPS[call.op].is_gradient) for call, *_ in stack.ran} == {("cuda:0", False)}
    assert (app.made.decisions, app.made.advice, app.made.report.trials) == ((), (), ())
    assert {f"{op} float16" for op in SDXL} <= app.made.verified["cuda:0"].keys()
    stack.ran.clear()
    App().uses(*SDXL)
    assert stack.ran == []


@pytest.mark.parametrize("cure", [FAST, {}], ids=["mended", "rerouted"])
def test_a_slow_miopen_costs_at_most_twice_that(radeon, cure):
    stack, app = radeon(replace(SLOW_MIOPEN, unless=cure)), App()
    app.uses(*SDXL)
    print(len(stack.ran), "cases and races,", len(on_miopen(stack)), "on MIOpen")
    assert len(stack.ran) <= 240 and len(on_miopen(stack)) <= 60
    assert [repair.id for repair in app.made.repairs] == ["miopen-fast-find"] * bool(cure)
    assert {each.routes[0] for each in app.made.decisions} == (set() if cure else {"native"})


def test_the_command_completes_an_apps_report_and_the_app_then_tests_nothing(radeon):
    stack = radeon(Fault("wrong", ("conv*",), ("miopen",), unless=FAST | {"MIOPEN_USER_DB_PATH": "*"}))
    App()
    outcome = assess(progress=Progress())
    assert outcome.works and outcome.report.settled and not outcome.policy.open
    assert {result.op for result in outcome.report.final_results} == set(OPS)
    anew = assess(refresh=True, progress=Progress())
    assert anew.policy.verified == outcome.policy.verified
    stack.ran.clear()
    App().uses(*OPS)
    assert stack.ran == []


def test_an_igpu_is_tested_when_it_is_named(radeon):
    radeon()
    assert assess(progress=Progress()).works and not assess(device="cuda:1", progress=Progress()).works


def test_an_old_torch_is_tested_at_once_since_it_cannot_be_intercepted(radeon):
    radeon(torch="2.1.2+rocm5.6")
    assert App().made.report.settled


def test_large_heads_alone_lose_fused_attention(radeon):
    radeon(LARGE_HEADS)
    app = App()
    assert [app.attends(head).avoid for head in (40, 64, 128, 256)] == [frozenset()] * 4
    assert app.attends(512)[:2] == ({"flash", "efficient"}, ("chunked", "math"))
    assert app.uses("sdpa")[0].avoid, "a call of unknown sizes may have a large head"
    assert not app.made.flags and "for heads over 256, flash attention gives wrong values" in str(app.made)


def test_the_opt_in_is_kept_despite_large_heads_and_repeats_only_fused_attention(radeon):
    switch = {"TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL": "1"}
    stack = radeon(
        Fault("unsupported", ("sdpa*",), ("flash", "efficient"), unless=switch), LARGE_HEADS, card=RX_7800
    )
    app = App()
    assert [repair.id for repair in app.made.repairs] == ["aotriton-experimental"] and not app.attends(
        64
    ).avoid
    repeated = {
        (call.op, route) for call, route, setup in stack.ran if setup != Setup() and route != "policy"
    }
    assert repeated == {("sdpa", "flash"), ("sdpa", "efficient"), ("sdpa", "math")}


@pytest.mark.parametrize(("routes", "flag"), [(("flash",), "sdpa.flash"), (("miopen",), "cudnn.enabled")])
def test_a_flag_is_set_at_the_first_start_where_nothing_that_it_governs_works(radeon, routes, flag):
    radeon(Fault("error", routes=routes))
    made = App().made
    assert [each.name for each in made.flags] == [flag] and made.open


def test_no_flag_is_set_on_the_word_of_the_first_ops(radeon):
    stack = radeon(Fault("error", ("conv?d",), ("miopen",)))
    assert not App().made.flags
    assert not any(OPS[call.op].is_gradient for call, *_ in stack.ran)


def test_a_late_fault_is_rerouted_now_and_repaired_at_the_next_start(radeon):
    radeon(Fault("error", ("conv3d",), ("miopen",), unless=FAST))
    first = App()
    assert first.uses("conv3d")[0].routes[0] == "conv2d_slices" and "conv3d" in str(first.made)
    second = App()
    assert [repair.id for repair in second.made.repairs] == ["miopen-fast-find"]
    assert not second.uses("conv3d")[0].avoid


def test_a_full_card_gets_the_safest_route_and_the_next_start_tests_first(radeon, monkeypatch):
    stack, app = radeon(), App()
    stack.ran.clear()
    monkeypatch.setattr(routing, "_has_room", lambda device: False)
    (rule,) = app.uses("sdpa", dtype="bfloat16")
    assert rule[:2] == ({"flash", "efficient"}, ("chunked", "math")) and stack.ran == []
    assert "sdpa bfloat16" in app.made.open["cuda:0"] and "could not be tested yet" in str(app.made)
    later = App().made
    assert "flash" in later.verified["cuda:0"]["sdpa bfloat16"] and not later.decisions


def test_a_worker_that_cannot_start_beside_the_app_blames_no_kernel(radeon):
    stack, app = radeon(), App()
    stack.faults = [Fault("crash", at_start=True)]
    assert app.uses("conv3d")[0].routes[0] == "native"
    stack.faults = []
    assert App().uses("conv3d")[0].routes[0] == "miopen"


def test_a_lack_of_memory_on_an_empty_card_is_a_fault_and_gets_its_repair(radeon):
    fault = Fault(
        "inconclusive", ("linear",), ("blas",), had_room=True, unless={"DISABLE_ADDMM_CUDA_LT": "1"}
    )
    radeon(fault)
    made = App().made
    assert [repair.id for repair in made.repairs] == ["addmm-without-lt"] and made.report.serves_an_app


def test_trials_are_not_made_again_when_an_open_verdict_is(radeon):
    stack = radeon(Fault("error", ("conv2d",), ("miopen",)), Fault("inconclusive", ("linear",), ("blas",)))
    assert len(App().made.report.trials) == 6
    stack.ran.clear()
    assert len(App().made.report.trials) == 6
    assert stack.ran and {setup == Setup() for *_, setup in stack.ran} == {True}


@pytest.mark.parametrize(("seconds", "is_kept"), [(4e-4, False), (1.2e-4, True)])
def test_a_repair_that_slows_healthy_calls_gives_way_to_rerouting_the_one_op(radeon, seconds, is_kept):
    switch = {"MIOPEN_DEBUG_CONV_WINOGRAD": "0"}
    radeon(
        Fault("wrong", ("conv1d_backward_weight",), ("miopen",), unless=switch),
        Fault("slow", ("conv*",), ("miopen",), seconds=seconds, only_with=switch),
    )
    outcome = assess(progress=Progress())
    (trial,) = (each for each in outcome.report.trials if each.id == "miopen-no-winograd")
    assert (trial.kept, "4.0 times as long" in trial.reason) == (is_kept, not is_kept)
    assert {each.op for each in outcome.policy.decisions} == (
        set() if is_kept else {"conv1d_backward_weight"}
    )
