"""An error that no phrase knows is told by where its traceback ends. The logs are synthetic."""

import pytest
from support.logs import first, ids

from xcompat import explain

SITE = r"D:\Comfy\python_embeded\Lib\site-packages"
STARTED = "To see the GUI go to: http://127.0.0.1:8188\n"


def traceback(error, *frames):
    lines = [f'  File "{SITE}\\{path}", line 7, in {function}\n    step()' for path, function in frames]
    return "\n".join(["Traceback (most recent call last):", *lines, error, ""])


@pytest.mark.parametrize(
    ("path", "function", "expected", "word"),
    [
        (r"sageattention\quant.py", "<module>", "extension-mismatch", "SageAttention"),
        (r"sageattention\core.py", "sageattn", "fused-call-failed", "--use-sage-attention"),
        (r"xformers\ops\fmha\flash.py", "apply", "xformers-call-failed", "xformers"),
        (r"bitsandbytes\cextension.py", "<module>", "extension-mismatch", "--no-deps bitsandbytes"),
        (r"triton\compiler\compiler.py", "compile", "fused-call-failed", "install triton-windows"),
        (r"torchaudio\_extension\utils.py", "_load_lib", "torchvision-mismatch", "torchaudio"),
        (r"torch\_inductor\scheduler.py", "create_backend", "compile-failed", "TORCHDYNAMO_DISABLE"),
        (r"torch\__init__.py", "<module>", "torch-import-fails", "reinstall torch"),
        (r"comfy_aimdo\model_vbar.py", "fault", "dynamic-vram", "--disable-dynamic-vram"),
    ],
)
def test_the_innermost_package_is_blamed(path, function, expected, word):
    frames = [(r"diffusers\models.py", "forward"), (path, function), (r"torch\_ops.py", "__call__")]
    (diagnosis,) = explain(traceback("OSError: something new", *frames))
    assert (diagnosis.id, diagnosis.handled) == (expected, False)
    assert word in diagnosis.fix
    assert diagnosis.evidence == ("OSError: something new",)


@pytest.mark.parametrize(
    ("error", "path", "function"),
    [
        ("ValueError: bad prompt", r"diffusers\pipeline.py", "check_inputs"),
        ("TypeError: pic should be a PIL Image", r"torchvision\transforms\functional.py", "to_tensor"),
        ("RuntimeError: invalid load key", r"torch\serialization.py", "load"),
        ("torch.OutOfMemoryError: CUDA out of memory.", r"sageattention\core.py", "sageattn"),
        ("RuntimeError: mat1 and mat2 shapes cannot be multiplied", r"bitsandbytes\functional.py", "gemv"),
        ("ModuleNotFoundError: No module named 'setuptools'", r"triton\runtime\build.py", "<module>"),
        ("ModuleNotFoundError: No module named 'torchvision.transforms.old'", r"basicsr\a.py", "<module>"),
    ],
)
def test_the_apps_own_mistakes_are_not(error, path, function):
    assert ids(traceback(error, (r"xformers\ops.py", "forward"), (path, function))) == []


@pytest.mark.parametrize(
    "module", ["triton", "sageattention", "flash_attn", "nunchaku", "torch", "nvdiffrast"]
)
def test_a_missing_gpu_package(module):
    assert first(f"ModuleNotFoundError: No module named '{module}'") == "package-missing"


def test_the_error_that_led_to_the_last_one_counts():
    cause = traceback("OSError: something new", (r"nunchaku\__init__.py", "<module>"))
    wrapper = traceback("RuntimeError: Failed to import the pipeline", (r"diffusers\utils.py", "get"))
    link = "\nThe above exception was the direct cause of the following exception:\n\n"
    assert first(cause + link + wrapper) == "extension-mismatch"
    assert first(cause + wrapper) is None
    assert first(cause + "subprocess.CalledProcessError: exit status 1") == "extension-mismatch"


def test_a_list_of_optional_backends_is_no_error():
    state = {"available": False, "unavailable_reason": "ImportError: No module named 'triton'"}
    assert ids(f"Found comfy_kitchen backend triton: {state}") == []


def test_a_package_that_the_app_got_past_is_a_warning_and_explains_no_later_error():
    log = traceback(
        "ImportError: DLL load failed while importing _C: The specified module",
        (r"nunchaku\a.py", "<module>"),
    )
    assert explain(log)[0].severity == "fatal"
    assert explain(log + STARTED)[0].severity == "warning"
    assert first(log + STARTED + "KeyError: 'model'") is None
    later = traceback("RuntimeError: CUDA error: misaligned address")
    assert first(log + STARTED + later) == "illegal-memory-access"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (r"CUDA error: no kernel image is available (at C:\src\nunchaku\gemm.cu:2)", "fused-call-failed"),
        (
            "The procedure entry point ?warn@c10@@YAXZ could not be located in the library",
            "extension-mismatch",
        ),
        ("Windows fatal exception: access violation\nFile D:/comfyui-rocm/a.py", "amd-native-crash"),
        (
            "ZLUDA device failed to pass basic operation test\nCUDA error: operation not supported",
            "zluda-cannot-compute",
        ),
    ],
)
def test_a_path_or_a_symbol_stands_in_for_the_traceback(log, expected):
    assert first(log) == expected
