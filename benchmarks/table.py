"""Fills the cells: workers start and warm up together, then take turns on the GPU in interleaved rounds."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.cells import OURS, Cell, Key
from benchmarks.rig import Rig, Worker, say, together
from benchmarks.targets import OVERHEAD_KEYS

_MOST_WORKERS = 6  # Each may hold a UNet and a math attention's scores, about 10 GiB, at one time.
_SAMPLE_SECONDS = 0.05
_SERIES_SECONDS = 1.5  # Past this the text encoder is planning for every length, which takes half a minute.
_WHOLE_SERIES = Key("healthy", "text-encoder", "stock")


class Table:
    def __init__(self, rig: Rig, keys: list[Key], quick: bool) -> None:
        self.cells: dict[Key, Cell] = {}
        self.facts: dict[str, Any] = {"policies": {}}
        self._rig = rig
        self._keys = keys
        self._longest_series = 12 if quick else 100
        self._stacks = list(dict.fromkeys(key.stack for key in keys))
        self._workers: dict[Key, Worker] = {}

    def prepare(self, budget: float) -> None:
        """Probes and tunes, while the workers import what they need."""
        started: dict[tuple[str, ...], Worker] = {}
        with ThreadPoolExecutor(32) as background:

            def worker(*arguments: str) -> Worker:
                if arguments not in started:
                    started[arguments] = self._rig.worker(*arguments)
                    background.submit(self._introduce, started[arguments])
                return started[arguments]

            self._workers = {key: worker(key.stack) for key in self._keys}
            together(self._probe, {key.stack for key in self._keys if key.policy in OURS})
            to_tune: dict[str, list[str]] = {}
            for key in self._keys:
                # A repair of the environment lasts as long as its process, and must precede the GPU's start.
                if key.policy in OURS and self.facts["policies"][key.stack].get("repairs"):
                    self._workers[key] = worker(key.stack, key.policy)
                if key.policy == "tuned":
                    to_tune.setdefault(key.stack, []).append(key.workload)
            self.facts["tune"] = self._rig.tune(to_tune, budget)

    def _introduce(self, worker: Worker) -> None:
        answer = worker.ask("describe", imports=list({key.workload for key in self._keys}))
        if "failure" in answer:
            say(f"a worker could not start: {answer}")
        else:
            self.facts["machine"] = answer

    def _probe(self, stack: str) -> None:
        policy = self._rig.answer(stack, "-m", "xcompat", "probe", "--json").get("policy", {})
        self.facts["policies"][stack] = policy
        say(
            f"{stack}: {len(policy.get('decisions', []))} decisions, {len(policy.get('repairs', []))} repairs"
        )

    def _batches(self, workload: str) -> Iterator[list[Key]]:
        batch: list[Key] = []
        for stack in self._stacks:
            keys = [key for key in self._keys if (key.stack, key.workload) == (stack, workload)]
            if batch and len({self._workers[key] for key in batch + keys}) > _MOST_WORKERS:
                yield batch
                batch = []
            batch += keys
        if batch:
            yield batch

    def _sample(self, key: Key, seconds: float, **options: Any) -> dict[str, Any]:
        return self._workers[key].ask(
            "sample", workload=key.workload, policy=key.policy, seconds=seconds, **options
        )

    def _warm(self, keys: list[Key]) -> None:
        def warm(key: Key) -> None:
            self.cells[key] = Cell()
            if key.policy == "tuned" and key.stack not in self.facts["tune"]:
                self.cells[key].failure = "tune failed"
            else:
                self.cells[key].record(self._sample(key, 0))

        def warm_shared(worker: Worker) -> None:
            for key in keys:
                if self._workers[key] is worker and key not in alone:
                    warm(key)

        # cudnn.benchmark times kernels as it warms up, so it needs the GPU to itself.
        alone = [key for key in keys if key.policy == "cudnn-benchmark"]
        together(warm_shared, {self._workers[key] for key in keys})
        for key in alone:
            warm(key)
        for key in keys:  # A death took its worker's warmth with it.
            if not self.cells[key].failure and any(
                self.cells[other].failure == "dies" and self._workers[other] is self._workers[key]
                for other in keys
            ):
                warm(key)

    @staticmethod
    def _has_enough(series: Cell) -> bool:
        """Three, since the first policy to meet a length also pays for cuBLAS's choice of kernels."""
        return len(series.samples) >= 3 or sum(series.samples) > 3 * _SERIES_SECONDS

    def _time(self, key: Key) -> None:
        cell, is_series = self.cells[key], key.workload == "text-encoder"
        if cell.failure or cell.cut or (is_series and self._has_enough(cell)):
            return
        series_seconds = self._longest_series if key == _WHOLE_SERIES else _SERIES_SECONDS
        cell.record(self._sample(key, series_seconds if is_series else _SAMPLE_SECONDS))

    def fill(self, workload: str, rounds: int) -> None:
        for keys in self._batches(workload):
            self._warm(keys)
            for turn in range(rounds):
                for key in reversed(keys) if turn % 2 else keys:
                    self._time(key)
            together(lambda worker: worker.ask("unload"), {self._workers[key] for key in keys})
            for stack in dict.fromkeys(key.stack for key in keys):
                row = (f"{key.policy} {self.cells[key]}" for key in keys if key.stack == stack)
                say(f"{workload} on {stack}: {'; '.join(row)}")
            for key in keys:
                if key.policy in OURS and self.cells[key].detail:
                    say(f"{' '.join(key)}: {self.cells[key].detail}")

    def overhead(self, pairs: int) -> dict[str, Any]:
        """Each policy's time over stock's on the healthy UNet step: the median of pairs, and its 95% interval."""
        stock, *ours = keys = OVERHEAD_KEYS
        first = {key: self._sample(key, 0, digest=True) for key in keys}
        rounds = []
        for turn in range(pairs):
            order = [*keys[turn % len(keys) :], *keys[: turn % len(keys)]]
            rounds.append({key: self._sample(key, 3 * _SAMPLE_SECONDS) for key in order})
            if failed := [
                answer for answer in [*first.values(), *rounds[-1].values()] if "failure" in answer
            ]:
                return {key.policy: failed[0] for key in ours}
        for key in keys:
            self._workers[key].ask("unload")
        outside = max(0, math.floor(pairs / 2 - 0.98 * math.sqrt(pairs) - 0.5))  # The sign test's interval.
        figures = {}
        for key in ours:
            ratios = sorted(each[key]["seconds"] / each[stock]["seconds"] for each in rounds)
            figures[key.policy] = {
                "ratio": statistics.median(ratios),
                "interval": [ratios[outside], ratios[-1 - outside]],
                "pairs": pairs,
                "identical": first[key]["digest"] == first[stock]["digest"],
            }
        return figures
