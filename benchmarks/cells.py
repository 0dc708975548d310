"""What is measured, and the result of each measurement."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.stacks import NAMED

# Those that need diffusers come first: a worker that dies later need not import it again.
WORKLOADS = (
    *("unet", "unet-batch-8", "vae", "conv-transpose", "conv3d"),
    *("image-attention", "video-attention", "vocoder", "text-encoder"),
)
STATIC = ("cudnn-benchmark", "comfy-priority", "cudnn-off", "math-only", "sliced")
OURS = ("xcompat", "tuned", "chunked", "after-subclass")
POLICIES = ("stock", *STATIC, *OURS)


class Key(NamedTuple):
    stack: str
    workload: str
    policy: str


@dataclass
class Cell:
    samples: list[float] = field(default_factory=list)
    peak: int | None = None  # Bytes beyond the weights and inputs; not known on the CPU.
    cut: str = ""  # How far a series got, if it was cut off: its time is then a lower bound.
    failure: str = ""
    detail: str = ""

    def record(self, answer: dict[str, Any]) -> None:
        self.failure, self.detail = answer.get("failure", ""), answer.get("detail", "")
        if "seconds" in answer:
            self.samples.append(answer["seconds"])
            self.cut = answer.get("cut", "")
        if "peak" in answer:
            self.peak = max(self.peak or 0, answer["peak"])

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def time_over(self, other: Cell) -> float:
        """Round by round where both ran in every round, since the host's speed drifts."""
        if len(self.samples) != len(other.samples):
            return self.seconds / other.seconds
        return statistics.median(a / b for a, b in zip(self.samples, other.samples, strict=True))

    def __str__(self) -> str:
        if self.failure:
            return self.failure
        milliseconds = self.seconds * 1e3
        time = f"{milliseconds:,.0f} ms" if milliseconds >= 100 else f"{milliseconds:.3g} ms"
        if self.cut:
            return f"> {time} (cut at {self.cut})"
        return time if self.peak is None else f"{time}, {self.peak / (1 << 30):.2f} GiB"


def markdown(cells: dict[Key, Cell]) -> str:
    policies = [policy for policy in POLICIES if any(key.policy == policy for key in cells)]
    rows = [["Workload", "Stack", *policies], ["---"] * (2 + len(policies))]
    for workload in WORKLOADS:
        measured = {key.stack for key in cells if key.workload == workload}
        for stack in [*(name for name in NAMED if name in measured), *sorted(measured.difference(NAMED))]:
            rows.append(
                [workload, stack, *(str(cells.get(Key(stack, workload, one), "")) for one in policies)]
            )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
