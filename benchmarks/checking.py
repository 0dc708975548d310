"""What `check` costs on 20 SDXL steps and a 1024 px decode, and what a learned route costs afterwards.

python -m benchmarks.checking [--small]
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.stacks import Stacks

_STEPS = 20
_HOT_KERNELS = ("GeluCUDAKernelImpl", "silu_kernel", "layer_norm")
_MOST_SECONDS, _MOST_GIB, _MOST_RATIO = 15, 1, 1.25


def _measure(small: bool, is_faulty: bool) -> dict[str, object]:
    import xcompat

    xcompat.configure(strict=True, quiet=True)
    import torch

    from benchmarks import workloads

    unet, vae = (workloads.build(name, small).call for name in ("unet", "vae"))
    on_gpu = torch.cuda.is_available()

    @torch.inference_mode()
    def image(steps: int = _STEPS) -> None:
        for _ in range(steps):
            unet()
        vae().cpu()

    def timed(work: Callable[[], None]) -> tuple[float, float]:
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        started = time.perf_counter()
        work()
        return time.perf_counter() - started, torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0

    results = []

    def checked() -> None:
        with xcompat.check() as result:
            image(1 if is_faulty else _STEPS)
        results.append(result)

    image(1)
    figures = {"check": timed(checked)}
    image(1)
    figures["plain"] = sorted(timed(image) for _ in range(3))[1]
    return {
        **figures,
        "summary": results[0].summary(),
        "findings": [each.message for each in results[0].findings],
    }


def main() -> None:
    options = sys.argv[1:]
    if "--child" in options:
        print(json.dumps(_measure("--small" in options, "--faulty" in options)))
        return
    with tempfile.TemporaryDirectory(prefix="xcompat-benchmarks-") as folder:
        stacks = Stacks(Path(folder))

        def run(stack: str, *more: str) -> dict:
            environment = stacks.environment(stack) | {"XCOMPAT_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
            command = [sys.executable, "-m", "benchmarks.checking", "--child", *options, *more]
            return json.loads(
                subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
            )

        def row(is_met: bool, target: str, measured: str) -> None:
            print(f"| {'met' if is_met else 'missed'} | {target} | {measured} |", flush=True)

        healthy = run("healthy")
        print(
            healthy["summary"],
            *healthy["findings"],
            "",
            "| Verdict | Target | Measured |",
            "| --- | --- | --- |",
            sep="\n",
        )
        seconds, gib = (
            checked - plain for checked, plain in zip(healthy["check"], healthy["plain"], strict=True)
        )
        row(
            seconds <= _MOST_SECONDS,
            f"Checking adds at most {_MOST_SECONDS} s",
            f"{seconds:.1f} s, to {healthy['plain'][0]:.2f} s",
        )
        row(gib <= _MOST_GIB, f"Checking adds at most {_MOST_GIB} GiB", f"{gib:.2f} GiB")
        for kernel in () if "--small" in options else _HOT_KERNELS:
            ratio = run(f"kernel:{kernel}=large", "--faulty")["plain"][0] / healthy["plain"][0]
            row(
                ratio <= _MOST_RATIO,
                f"With `{kernel}` learned, at most {_MOST_RATIO} times the healthy time",
                f"{ratio:.2f}",
            )


if __name__ == "__main__":
    main()
