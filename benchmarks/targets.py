"""The project's targets, judged from measured figures. One whose figures are absent is left out."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from benchmarks.cells import STATIC, WORKLOADS, Cell, Key
from benchmarks.stacks import BARE, BARE_WITHOUT_TRITON

_MIB = 1 << 20
_ROUNDING = 2 * _MIB  # torch's allocator may hand out a block this much larger than was asked for.
_WITHOUT_CONVOLUTIONS = ("no-runtime-engines", "no-forward-engines")
MEMORY_KEYS = [
    Key("healthy", "video-attention", "chunked"),
    Key("healthy", "vae", "stock"),
    *(Key(stack, "vae", "xcompat") for stack in _WITHOUT_CONVOLUTIONS),
]
OVERHEAD_KEYS = [Key("healthy", "unet", policy) for policy in ("stock", "xcompat", "after-subclass")]
_ON_OUR_KERNELS = {"unet-batch-8": 1.15, "vae": 1.15, "image-attention": 1.5, "video-attention": 1.4}


def kernel_keys(workloads: Iterable[str]) -> list[Key]:
    rows = (
        ("healthy", "stock"),
        (BARE, "xcompat"),
        (BARE_WITHOUT_TRITON, "sliced"),
        (BARE_WITHOUT_TRITON, "xcompat"),
    )
    return [Key(stack, workload, policy) for workload in workloads for stack, policy in rows]


class Verdict(NamedTuple):
    target: str
    measured: str
    met: bool | None  # None where the figures do not settle it.

    def __str__(self) -> str:
        word = {True: "met", False: "MISSED", None: "unsettled"}[self.met]
        return f"| {word} | {self.target} | {self.measured} |"


def _ratio(
    target: str, ours: Cell | None, base: Cell | None, limit: float, of: str = "seconds"
) -> Iterator[Verdict]:
    if ours and ours.failure:
        yield Verdict(target, ours.failure, False)
    elif ours and base and not base.failure and getattr(base, of):
        ratio = ours.time_over(base) if of == "seconds" else getattr(ours, of) / getattr(base, of)
        met = ratio <= limit
        # The time of a series that was cut off is only a lower bound.
        bound = {(True, False): "over ", (False, True): "under "}.get((bool(ours.cut), bool(base.cut)), "")
        if ours.cut and base.cut:
            yield Verdict(target, "both were cut off", None)
        else:
            yield Verdict(
                target, f"{bound}{ratio:.3f} times", None if (ours.cut if met else base.cut) else met
            )


def _against_healthy(cells: dict[Key, Cell]) -> Iterator[Verdict]:
    def compare(target: str, key: Key, limit: float, of: str = "seconds") -> Iterator[Verdict]:
        base = cells.get(Key("healthy", key.workload, "stock"))
        text = (
            f"{key.workload} on {key.stack}, {key.policy}: {target} at most {limit:g} times healthy stock's"
        )
        return _ratio(text, cells.get(key), base, limit, of)

    yield from compare("time", Key("12=abort", "vae", "xcompat"), 1.03)
    yield from compare("memory", Key("12=abort", "vae", "xcompat"), 1.03, "peak")
    yield from compare("time", Key("12=abort", "conv-transpose", "xcompat"), 2)
    for stack in _WITHOUT_CONVOLUTIONS:
        yield from compare("memory", Key(stack, "vae", "xcompat"), 1.25, "peak")
    for workload, limit in _ON_OUR_KERNELS.items():
        yield from compare("time", Key(BARE, workload, "xcompat"), limit)
        yield from compare("memory", Key(BARE, workload, "xcompat"), 1.25, "peak")
    for workload in WORKLOADS:
        ours, theirs = (cells.get(Key(BARE_WITHOUT_TRITON, workload, each)) for each in ("xcompat", "sliced"))
        if theirs:
            subject = f"{workload} on {BARE_WITHOUT_TRITON}, xcompat"
            yield from _ratio(f"{subject}: time at most 1.05 times sliced's", ours, theirs, 1.05)
            if workload.endswith("attention"):
                yield from _ratio(f"{subject}: memory at most sliced's", ours, theirs, 1, "peak")
        yield from compare(
            "time", Key("healthy", workload, "tuned"), 0.1 if workload == "text-encoder" else 1.02
        )
    chunked = cells.get(MEMORY_KEYS[0])
    if chunked and (chunked.failure or chunked.peak):
        met = not chunked.failure and chunked.peak <= 1024 * _MIB
        yield Verdict("video-attention in chunks: at most 1 GiB beyond its operands", str(chunked), met)


def _against_static(cells: dict[Key, Cell]) -> Iterator[Verdict]:
    for key, ours in cells.items():
        if key.stack in ("healthy", BARE_WITHOUT_TRITON) or key.policy not in ("xcompat", "tuned"):
            continue
        rivals = {policy: cells.get(key._replace(policy=policy)) for policy in STATIC}
        alive = {policy: cell for policy, cell in rivals.items() if cell and not cell.failure}
        if not alive:
            continue
        name = min(alive, key=lambda policy: (bool(alive[policy].cut), alive[policy].seconds))
        subject, best = f"{key.workload} on {key.stack}, {key.policy}", alive[name]
        for verdict in _ratio(f"{subject}: within 2% of {name}, in no more memory", ours, best, 1.02):
            if ours.peak is None or best.peak is None or ours.cut:
                yield verdict
            else:
                measured = f"{verdict.measured}, {(ours.peak - best.peak) / _MIB:+.0f} MiB"
                yield Verdict(verdict.target, measured, ours.peak <= best.peak + _ROUNDING and verdict.met)
        if key == Key("12=abort", "vae", "xcompat"):
            # Policies that leave cuDNN on survive this decode, which has no transposed convolution.
            off = cells.get(key._replace(policy="cudnn-off"))
            yield from _ratio(f"{subject}: at most 1/1.5 of cudnn-off's time", ours, off, 1 / 1.5)


def _startup(figures: dict[str, Any]) -> Iterator[Verdict]:
    for stack, limit in (("healthy", 5), ("12=abort", 8)):
        seconds = figures["cold"].get(stack)
        measured = "failed" if seconds is None else f"{seconds:.1f} s"
        met = seconds is not None and seconds <= limit
        yield Verdict(f"cold configure() on {stack}: at most {limit} s", measured, met)
    for name, warm in figures["warm"].items():
        share = warm["configure"] / warm["torch"]
        yield Verdict(
            f"warm configure() on {name}: at most 3% of that import, no child, no CUDA context",
            f"{warm['configure'] * 1e3:.0f} ms of {warm['torch']:.1f} s ({share:.1%}), "
            f"{warm['children']} children, {'a' if warm['context'] else 'no'} context; "
            f"first calls load up to {warm['routes'] * 1e3:.0f} ms more",
            share <= 0.03 and not warm["children"] and not warm["context"],
        )


def _overhead(policy: str, figures: dict[str, Any]) -> Iterator[Verdict]:
    target = f"guards, {policy}: at most 2% of a UNet step"
    if "failure" in figures:
        yield Verdict(target, figures["failure"], False)
        return
    low, high = (ratio - 1 for ratio in figures["interval"])
    measured = (
        f"{figures['ratio'] - 1:+.1%} (95% interval {low:+.1%} to {high:+.1%}, {figures['pairs']} pairs)"
    )
    yield Verdict(target, measured, figures["ratio"] <= 1.02)
    same = figures["identical"]
    yield Verdict(
        f"guards, {policy}: the UNet's output has stock's bits", "identical" if same else "different", same
    )


def judge(cells: dict[Key, Cell], figures: dict[str, Any]) -> list[Verdict]:
    return [
        *_against_static(cells),
        *_against_healthy(cells),
        *(verdict for each in figures.get("overhead", {}).items() for verdict in _overhead(*each)),
        *(_startup(figures["startup"]) if "startup" in figures else ()),
    ]
