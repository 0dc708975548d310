"""The fault libraries, on the real cuDNN where its wheel is importable. Descriptors need no GPU."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

OPENINGS = {
    # How a program that links to cuDNN, as torch does, reaches it.
    "linked-local": "ctypes.CDLL(path, ctypes.RTLD_LOCAL); cudnn = ctypes.CDLL(None)",
    "linked-global": "ctypes.CDLL(path, ctypes.RTLD_GLOBAL); cudnn = ctypes.CDLL(None)",
    "dlsym": "cudnn = ctypes.CDLL(path)",
}
PROGRAM = """
import ctypes, sys, time
path = sys.argv[1]
{opening}
def create(kind):
    descriptor = ctypes.c_void_p()
    return cudnn.cudnnBackendCreateDescriptor(kind, ctypes.byref(descriptor)), bool(descriptor)
{code}
"""


def python(environment, code, *arguments, timeout=60):
    command = [sys.executable, "-u", "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


@pytest.fixture
def libraries():
    for folder in sys.path:
        if Path(folder, "nvidia/cudnn/lib/libcudnn.so.9").exists():
            return Path(folder, "nvidia/cudnn/lib")
    return pytest.skip("needs cuDNN 9: pip install --no-deps nvidia-cudnn-cu13")


@pytest.fixture(params=OPENINGS)
def on(request, stacks, libraries):
    def run(stack, code, log=None, timeout=60):
        program = PROGRAM.format(opening=OPENINGS[request.param], code=code)
        return python(stacks.environment(stack, log), program, libraries / "libcudnn.so.9", timeout=timeout)

    return run


def test_abort_panics_like_zluda_and_spares_other_types(on):
    done = on("12=abort", "print(create(10)); create(12)")
    assert (done.returncode, done.stdout) == (-signal.SIGABRT, "(0, True)\n")
    assert "[ZLUDA] Unknown descriptor type: 12" in done.stderr


def test_several_faults_fail_with_cudnn_statuses(on):
    done = on("11=fail,create=fail", "print(create(11), create(12), cudnn.cudnnCreate(None))")
    assert done.stdout == "(3000, False) (0, True) 1001\n"


def test_hang_never_returns(on):
    with pytest.raises(subprocess.TimeoutExpired):
        on("5=hang", "create(5)", timeout=1)


def test_delay_waits_and_then_works(on):
    code = "create(10); start = time.monotonic(); print(create(12), time.monotonic() - start >= 0.2)"
    assert on("12=delay:200", code).stdout == "(0, True) True\n"


def test_log_names_each_type_once(on, tmp_path):
    on("healthy", "create(17); create(1); create(17)", log=tmp_path / "log")
    assert (tmp_path / "log").read_text().split() == ["17", "1"]


@pytest.mark.parametrize("fault", ["12", "12=explode", "x=abort", "128=abort", "-1=fail", "12=delay:soon"])
def test_a_mistyped_fault_stops_the_program(stacks, fault):
    done = python({**stacks.environment("12=abort"), "CUDNN_FAULTS": fault}, "print('ran')")
    assert (done.returncode, done.stdout) == (2, "")
    assert fault in done.stderr


def test_dlsym_still_searches_the_callers_scope(stacks, tmp_path):
    source = '#include <dlfcn.h>\nint finds_itself(void) { return dlsym(0, "finds_itself") != 0; }'
    library = tmp_path / "local.so"
    build = ["gcc", "-shared", "-fPIC", "-o", library, "-xc", "-", "-ldl"]
    subprocess.run(build, input=source, text=True, check=True)
    code = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).finds_itself())"
    assert python(stacks.environment("12=abort"), code, library).stdout == "1\n"


@pytest.mark.parametrize(("stack", "loads"), [("no-runtime-engines", False), ("no-nvrtc-builtins", True)])
def test_only_the_named_library_is_hidden(stacks, libraries, stack, loads):
    library = libraries / "libcudnn_engines_runtime_compiled.so.9"
    done = python(stacks.environment(stack), "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library)
    assert (done.returncode == 0) == loads, done.stderr


def test_an_unknown_stack_is_refused(stacks):
    with pytest.raises(ValueError, match="no stack 'helthy'"):
        stacks.environment("helthy")
