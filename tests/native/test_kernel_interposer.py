"""The kernel interposer, in front of a stand-in for the CUDA runtime that prints each launch."""

import signal
import subprocess

import pytest

RUNTIME = """
#include <stdio.h>
typedef struct { unsigned x, y, z; } Dim3;
int cudaFuncGetName(const char **name, const void *kernel) { *name = kernel; return 0; }
int cudaGetLastError(void) { return 0; }
int cudaLaunchKernel(const void *kernel, Dim3 grid) { printf("%s:%u ", (char *)kernel, grid.x); return 0; }
"""
APP = """
#include <stdio.h>
typedef struct { unsigned x, y, z; } Dim3;
int cudaLaunchKernel(const void *, Dim3, Dim3, void **, size_t, void *), cudaGetLastError(void);
void launch(const char *name, unsigned blocks) {
    cudaLaunchKernel(name, (Dim3){blocks, 1, 1}, (Dim3){1, 1, 1}, 0, 0, 0);
    printf("%d ", cudaGetLastError());
}
int main(void) { launch("my_norm", 2048); launch("gelu", 4000); launch("add", 4000); }
"""


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runtime")
    runtime = folder / "libcudart.so.13"
    for source, options in (
        (RUNTIME, ["-shared", "-fPIC", f"-Wl,-soname,{runtime.name}", "-o", runtime]),
        (APP, ["-xnone", runtime, f"-Wl,-rpath,{folder}", "-o", folder / "app"]),
    ):
        subprocess.run(["gcc", "-xc", "-", *options], input=source, text=True, check=True)
    return lambda environment: subprocess.run(folder / "app", env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("how", "printed"),
    [
        ("skip", "0 0 add:4000 0 "),
        ("error", "98 98 add:4000 0 "),
        ("large", "my_norm:2048 0 gelu:2000 0 add:4000 0 "),
    ],
)
def test_only_the_named_kernels_break(stacks, app, how, printed):
    assert app(stacks.environment(f"kernel:norm,gelu={how}")).stdout == printed


def test_abort_ends_the_process(stacks, app):
    assert app(stacks.environment("kernel:gelu=abort")).returncode == -signal.SIGABRT


def test_a_mistyped_way_stops_the_program(stacks, app):
    done = app({**stacks.environment("kernel:gelu=skip"), "BAD_HOW": "explode"})
    assert (done.returncode, done.stdout) == (2, "")
    assert "BAD_HOW=explode" in done.stderr
