"""Real logs get the right diagnosis first, and look-alikes get none."""

import pytest
from support.logs import SIX, first, ids, records, sample

from xcompat import explain

REPORTS = records("reports")
PLAN_WARNING = next(report["log"] for report in REPORTS if report["id"] == "cudnn-plan-failed-warning")
BANNER = "pytorch version: 2.5.0+cu124\nDevice: cuda:0 NVIDIA GeForce RTX 4090\ncuDNN version: 90100\n"


@pytest.mark.parametrize("name", SIX)
def test_the_six_logs(name):
    diagnosis = explain(sample(name))[0]
    assert diagnosis.id == SIX[name]
    assert diagnosis.evidence
    assert all(line in sample(name) for line in diagnosis.evidence if name != "not-initialized")


@pytest.mark.parametrize(
    ("name", "cause", "cure"),
    [
        ("miopen-winograd", "miopen-winograd-missing", "MIOPEN_DEBUG_CONV_WINOGRAD=0"),
        ("miopen-damaged-cache", "miopen-database", "MIOPEN_CUSTOM_CACHE_DIR="),
        ("rocblas-gfx1103", "gfx-override", "HSA_OVERRIDE_GFX_VERSION=11.0.0"),
        ("unknown-override", "gfx-unknown", "Remove HSA_OVERRIDE_GFX_VERSION"),
        ("triton-gfx1030", "triton-drops-card", "triton<3.9"),
    ],
)
def test_logs_of_amds_real_libraries_get_the_cure_that_was_seen_to_work(name, cause, cure):
    diagnosis = explain(sample(name))[0]
    assert diagnosis.id == cause
    assert cure in diagnosis.fix


@pytest.mark.parametrize("report", REPORTS + records("wordings"), ids=lambda report: report["source"][19:])
def test_public_reports(report):
    assert first(report["log"]) == report["expected"]
    if "context" in report:
        assert first(f"{report['context']}\n{report['log']}") == report["expected_in_context"]


@pytest.mark.parametrize("warning", ["", PLAN_WARNING, "Failed to create CUDAExecutionProvider."])
@pytest.mark.parametrize(
    "error",
    [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB",
        "RuntimeError: CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "RuntimeError: CUDA error: invalid device ordinal"
        "\nCUDA kernel errors might be asynchronously reported",
        "RuntimeError: Given groups=1, weight of size [320, 4, 3, 3], expected input[2, 9, 64, 64] to have 4",
        "RuntimeError: Input type (torch.cuda.FloatTensor) and weight type (torch.cuda.HalfTensor) differ",
        "ModuleNotFoundError: No module named 'cudnn'",
        "ImportError: libcurl.so.4: cannot open shared object file: No such file or directory",
        "requests.exceptions.HTTPError: 401 Client Error: Unauthorized",
        "Assertion `srcIndex < srcSelectDimSize` failed."
        "\nRuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED",
        "Could not load dynamic library 'libcudnn.so.8'; dlerror: libcudnn.so.8: cannot open shared object"
        "\nKeyError: 'model'",
        "│ ❱ 41 │   if 'CUDNN_STATUS_NOT_SUPPORTED' in message:   │\nNameError: name 'message'",
    ],
)
def test_other_failures_are_not_blamed_on_the_gpu_stack(warning, error):
    assert ids(f"{BANNER}{warning}\n{error}\n") == []


def test_a_lone_harmless_warning_is_called_harmless():
    (diagnosis,) = explain(BANNER + PLAN_WARNING)
    assert (diagnosis.severity, diagnosis.handled) == ("harmless", False)
    assert "harmless" in diagnosis.cause


def test_the_fatal_error_is_found_among_harmless_ones():
    warnings = f"{PLAN_WARNING}\n" * 50
    found = explain(f"{warnings}RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED\n{warnings}")
    assert (found[0].id, found[-1].id) == ("cudnn-refused-call", "cudnn-plan-warning")


def test_a_later_error_does_not_hide_the_gpu_fault():
    assert first(sample("zluda-descriptor") + "subprocess.CalledProcessError: exit 1") == "zluda-descriptor"


@pytest.mark.parametrize(
    "ours",
    [
        "/app/net.py:3: XcompatWarning: cuDNN refused conv2d in float16 on cuda:0 (input 1x4x9x9): {error}",
        "WARNING:xcompat:xcompat: Convolution (conv2d): cuDNN fails ({error}).",
        "[WARNING] xcompat: Convolution (conv2d): cuDNN fails ({error}).",
        "xcompat: Convolution (conv2d): cuDNN fails ({error}). It now uses torch's own kernel.",
    ],
)
def test_an_error_that_xcompat_got_past_is_not_blamed(ours):
    error = "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"
    mentions = (ours.format(error=error) + "\n") * 4
    assert ids(f"{mentions}RuntimeError: mat1 and mat2 shapes cannot be multiplied") == []
    assert first(f"{mentions}RuntimeError: {error}\n{mentions}") == "cudnn-refused-call"


@pytest.mark.parametrize(
    ("machine", "frame", "expected"),
    [
        ("", 'torch/nn/modules/conv.py", line 543 in _conv_forward', "kernel-crash"),
        ("", 'torch/cuda/__init__.py", line 412 in _lazy_init', "driver-aborts"),
        ("", 'cv2/__init__.py", line 153 in bootstrap', None),
        ("Radeon RX 6600", 'app/sampler.py", line 7 in step', "amd-native-crash"),
        ("Radeon RX 6600", 'torch/storage.py", line 470 in __getitem__', None),
    ],
)
def test_a_native_crash_is_blamed_only_where_the_log_points_at_the_gpu_stack(machine, frame, expected):
    record = f'Fatal Python error: Segmentation fault\n\nStack (most recent call first):\n  File "/x/{frame}'
    assert first(f"{machine}\n{record}") == expected
