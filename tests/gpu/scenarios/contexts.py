"""The model in each way that an app might run it."""

from concurrent.futures import ThreadPoolExecutor

import torch
from harness import assert_close, device, main
from model import Trial
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def threads():
    trials = [Trial() for _ in range(3)]
    with ThreadPoolExecutor(len(trials)) as pool:
        list(pool.map(Trial.run, trials * 3))


def autocast():
    trial = Trial(torch.float32)
    trial.model.forward = torch.autocast(device(), torch.float16)(trial.model.forward)
    results = trial.step()
    assert results[0].dtype == torch.float16
    trial.verify(results)


def inference_mode():
    trial = Trial()
    with torch.inference_mode():
        assert_close("the output", trial.model(trial.image), trial.expected[0])


def _run_until_optimised(trial, module):
    with torch.jit.fuser("none"):  # The fuser needs NVRTC, which one of the stacks lacks.
        for _ in range(3):  # TorchScript profiles the first calls and then rewrites the graph.
            trial.run(module)


def script():
    trial = Trial()
    _run_until_optimised(trial, torch.jit.script(trial.model))


def trace():
    trial = Trial()
    _run_until_optimised(trial, torch.jit.trace(trial.model, trial.image, check_trace=False))


def cuda_graph():
    trial = Trial()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        trial.step()
    with torch.cuda.graph(graph, stream=stream):
        results = trial.step()
    for result in results:
        result.zero_()
    graph.replay()
    trial.verify(results)


def compiled():
    trial = Trial()
    trial.run(torch.compile(trial.model, fullgraph=True))


def cudnn_first_block():
    trial = Trial()
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], True):
        trial.run()


def cudnn_only_block():
    trial = Trial()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        trial.run()


def flag_resets():
    torch.backends.cudnn.enabled = torch.backends.cudnn.benchmark = True
    for backend in ("cudnn", "flash", "mem_efficient", "math"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(True)
    Trial().run()


def direct_calls():
    """ComfyUI calls torch.cudnn_convolution itself for conv3d."""
    video, weight = torch.randn(1, 16, 4, 16, 16).half(), torch.randn(16, 16, 3, 3, 3).half()
    operands, ones = (video.to(device()), weight.to(device())), [1, 1, 1]
    flags = {"benchmark": False, "deterministic": False, "allow_tf32": True}
    actual = torch.cudnn_convolution(*operands, ones, ones, ones, 1, **flags)
    assert_close("conv3d", actual, F.conv3d(video.double(), weight.double(), padding=1))
    actual = torch.cudnn_convolution_transpose(*operands, ones, [0, 0, 0], ones, ones, 1, **flags)
    assert_close("conv_transpose3d", actual, F.conv_transpose3d(video.double(), weight.double(), padding=1))


CHECKS = (
    threads, autocast, inference_mode, script, trace, cuda_graph, compiled,
    cudnn_first_block, cudnn_only_block, flag_resets, direct_calls,
)  # fmt: skip

if __name__ == "__main__":
    main(*CHECKS)
