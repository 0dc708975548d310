"""A real cuDNN and real kernels, broken on purpose: the environment of each named stack. Needs Linux and gcc."""

from __future__ import annotations

import json
import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
BARE, BARE_WITHOUT_TRITON = "no-libraries", "no-libraries-no-triton"
"""No fused attention and no convolution library, as under ZLUDA."""
BROKEN = (
    "12=abort",
    "no-nvrtc-builtins",
    "no-runtime-engines",
    "no-forward-engines",
    BARE,
    BARE_WITHOUT_TRITON,
)
NAMED = ("healthy", *BROKEN)
DESCRIPTOR_TYPES = range(44)  # cudnnBackendDescriptorType_t in cuDNN 9.19.

_HIDDEN = {
    "no-nvrtc-builtins": "libnvrtc-builtins",
    **dict.fromkeys(("no-runtime-engines", BARE, BARE_WITHOUT_TRITON), "libcudnn_engines_runtime_compiled"),
}
_FUSED_ATTENTION = "flash_fwd,fmha_cutlass"
_FAULT = re.compile(r"(\d{1,2}|create)=(abort|fail|hang|delay:\d+)")
_BAD_KERNEL = re.compile(r"kernel:([\w,]+)=(skip|error|abort|large)")


def checked(stack: str) -> str:
    if not (stack in NAMED or _BAD_KERNEL.fullmatch(stack) or all(map(_FAULT.fullmatch, stack.split(",")))):
        examples = "11=fail,12=delay:50 or kernel:layer_norm=skip"
        raise ValueError(f"no stack {stack!r}: use {', '.join(NAMED)}, or faults like {examples}")
    return stack


class Stacks:
    """Builds the fault libraries in `folder`, and gives environments that use them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for source in (ROOT / "native" / "faults").glob("*.c"):
            options = ["-O2", "-Wall", "-Wextra", "-shared", "-fPIC", "-o", self._library(source.stem)]
            subprocess.run(["gcc", *options, source, "-ldl"], check=True)
        rule = {"operation": "ConvFwd", "cudnn_version_start": 8000, "cudnn_version_end": -1}
        rules = [{"rule_id": f"ConvFwd_{engine}", "engine": engine, **rule} for engine in range(128)]
        self._errata = folder / "errata.json"
        self._errata.write_text(json.dumps({"version": 1, "rules": rules}))
        self._no_triton = folder / "no-triton"
        self._no_triton.mkdir(exist_ok=True)
        (self._no_triton / "triton.py").write_text("raise ModuleNotFoundError('No Triton.', name='triton')")

    def _library(self, name: str) -> str:
        return str(self._folder / f"{name}.so")

    def environment(self, stack: str, log: Path | None = None) -> dict[str, str]:
        """The whole environment of a process on `stack`: one of NAMED, or an interposer's faults.

        `log` gains a line for each descriptor type that the process creates. The process can import
        this checkout's xcompat and benchmarks.
        """
        environment = dict(os.environ)

        def prepend(name: str, value: str) -> None:
            environment[name] = ":".join(filter(None, [value, environment.get(name)]))

        prepend("PYTHONPATH", f"{ROOT / 'src'}:{ROOT}")
        kernels = f"kernel:{_FUSED_ATTENTION}=error" if checked(stack).startswith(BARE) else stack
        if bad := _BAD_KERNEL.fullmatch(kernels):
            prepend("LD_PRELOAD", self._library("kernel_interposer"))
            environment["BAD_KERNEL"], environment["BAD_HOW"] = bad.groups()
        if stack == BARE_WITHOUT_TRITON:
            prepend("PYTHONPATH", str(self._no_triton))
        if stack in _HIDDEN:
            prepend("LD_AUDIT", self._library("hide_library"))
            # An auditor's own copy of libc uses up the static thread-local space that torch needs.
            prepend("GLIBC_TUNABLES", "glibc.rtld.optional_static_tls=65536")
            environment["HIDE_LIBRARY"] = _HIDDEN[stack]
        elif stack == "no-forward-engines":
            environment["CUDNN_ERRATA_JSON_FILE"] = str(self._errata)
        elif stack != "healthy" and not bad:
            environment["CUDNN_FAULTS"] = stack
        if log:
            environment["CUDNN_FAULTS_LOG"] = str(log)
        if log or "CUDNN_FAULTS" in environment:
            prepend("LD_PRELOAD", self._library("cudnn_interposer"))
        return environment
