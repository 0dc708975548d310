"""The CPU provider is the real one. Every other provider is the stand-in beside this file."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from xcompat.detection.model import Device, Environment, TorchBuild
from xcompat.policy.decide import decide
from xcompat.policy.model import Policy
from xcompat.probing import onnx
from xcompat.probing.onnx import CPU, CUDA, ROCM
from xcompat.probing.results import Report
from xcompat.probing.setups import Setup
from xcompat.probing.tasks import TorchWorker
from xcompat.records import from_json, to_json

PROCESSOR, CARD = Device("CPU", "cpu", "cpu"), Device("A card", "cuda", "cuda:0")
EMPTY = Report(Environment("cuda", "linux", "3", TorchBuild("2.11.0", cuda="13.0")), ())
needs_onnxruntime = pytest.mark.skipif(
    not importlib.util.find_spec("onnxruntime"), reason="needs onnxruntime"
)
APP = """
import sys, numpy, xcompat
providers = xcompat.configure().onnx_providers
assert "onnxruntime" not in sys.modules
import onnxruntime
from onnxruntime.datasets import get_example
print(providers, onnxruntime.InferenceSession(get_example("sigmoid.onnx"), providers=providers).get_providers())
"""


@needs_onnxruntime
def test_the_real_cpu_provider_is_verified_shown_and_usable():
    def python(*arguments):
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        return subprocess.check_output([sys.executable, *arguments], text=True, env=environment)

    body = json.loads(python("-m", "xcompat", "probe", "--json", "--device", "cpu"))
    assert body["policy"]["onnx_providers"] == [CPU]
    assert f"onnxruntime {body['onnxruntime']['version']} works on CPU." in python(
        "-m", "xcompat", "probe", "--device", "cpu"
    )
    assert python("-c", APP.replace("configure()", "configure('cpu')")) == f"{(CPU,)} {[CPU]}\n"


def test_without_onnxruntime_the_worker_is_not_asked(monkeypatch):
    monkeypatch.delitem(sys.modules, "onnxruntime", raising=False)
    monkeypatch.setattr(sys, "path", [])
    assert onnx.with_providers(EMPTY, None, PROCESSOR) is EMPTY
    assert decide(EMPTY).onnx_providers == ()


def test_an_onnxruntime_that_cannot_be_imported_is_named(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('DLL load failed')")
    monkeypatch.syspath_prepend(tmp_path)
    with TorchWorker(Setup(), 30) as worker:
        policy = decide(onnx.with_providers(EMPTY, worker, PROCESSOR))
    assert policy.onnx_providers == ()
    assert "cannot be imported (DLL load failed)" in policy.advice[0]


@pytest.fixture(scope="module")
def standin(tmp_path_factory):
    faults = tmp_path_factory.mktemp("standin") / "faults.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("standin"))
        worker = TorchWorker(Setup({"ONNX_STANDIN": str(faults)}), 30)
        worker.hello()

    def probe(providers, device=CARD):
        faults.write_text(json.dumps(providers | {CPU: providers.get(CPU, "none")}))
        report = onnx.with_providers(EMPTY, worker, device)
        return report.onnxruntime.attempts, decide(report)

    with worker:
        yield probe


@needs_onnxruntime
class TestStandIn:
    def test_a_sound_provider_comes_first_and_remote_or_compiling_ones_are_not_run(self, standin):
        untouched = dict.fromkeys(["TensorrtExecutionProvider", "AzureExecutionProvider"], "abort")
        attempts, policy = standin(untouched | {CUDA: "none"})
        assert [each.status for each in attempts] == ["unsupported", "ok", "ok"]
        assert (policy.onnx_providers, policy.advice) == ((CUDA, CPU), ())

    @pytest.mark.parametrize(
        ("fault", "status", "fallback", "tries"),
        [
            ("absent", "error", "session", 1),
            ("no-nodes", "error", "node", 1),
            ("retreat", "error", "run", 2),
            ("abort", "crash", None, 2),
            ("raise", "error", None, 2),
            ("wrong", "wrong", None, 2),
            ("nan", "wrong", None, 2),
            ("memory", "inconclusive", None, 1),
        ],
    )
    def test_a_faulty_provider_is_left_out(self, standin, fault, status, fallback, tries):
        attempts, policy = standin({ROCM: fault})
        assert [(each.status, each.fallback) for each in attempts] == [(status, fallback)] * tries + [
            ("ok", None)
        ]
        assert policy.onnx_providers == (CPU,)
        assert "ROCM provider" in policy.advice[0]

    def test_options_rescue_a_provider_on_its_own_card(self, standin):
        options = {"device_id": "1", "cudnn_conv_algo_search": "HEURISTIC"}
        faults = [[{"device_id": "1"}, "abort"], [options, "none"]]
        _, policy = standin({CUDA: faults}, Device("A card", "cuda", "cuda:1"))
        assert from_json(Policy, json.loads(json.dumps(to_json(policy)))).onnx_providers == (
            (CUDA, options),
            CPU,
        )
        assert "crashes" in policy.advice[0]

    def test_a_provider_that_leaves_one_op_to_the_cpu_is_kept_with_a_word(self, standin):
        _, policy = standin({CUDA: "no-transpose"})
        assert policy.onnx_providers == (CUDA, CPU)
        assert "leaves ConvTranspose in float32 and ConvTranspose in float16 to the CPU" in policy.advice[0]

    def test_a_probe_of_the_cpu_spares_the_gpu_and_judges_the_cpu(self, standin):
        attempts, policy = standin({CUDA: "abort", CPU: "wrong"}, PROCESSOR)
        assert [each.status for each in attempts] == ["unsupported", "wrong"]
        assert policy.onnx_providers == ()
