"""MIOpen's search for each new shape, on a simulated card whose search grows with the tensor."""

import math
from dataclasses import replace

import pytest
from support.reports import NVIDIA

from xcompat.probing import slowness
from xcompat.probing.results import Result
from xcompat.probing.tasks import CaseReply, RaceReply, Timing

RADEON = replace(NVIDIA, runtime="rocm", architecture="gfx1100")
KEY = ("conv2d", "float16", "miopen")


class Searching:
    timeout = 30

    def __init__(self, compiling, search):
        self._compiling, self._search, self.races = compiling, search, []

    def run(self, race, timeout=None):
        self.races.append(race)
        share = math.prod(race.call.tensors["input"].shape) / 128**3
        first = {"miopen": self._compiling + self._search * share, "native": 0.002}
        times = {
            route: Timing((0.001,) * race.rounds, new_shape=(first[route],) * race.new_shapes)
            for route in race.routes or ["miopen"]
        }
        return RaceReply(taken="miopen", times=times)


def slow_routes(worker):
    results = {
        (*KEY[:2], route): Result(KEY[0], route, KEY[1], "ok", "cuda:0") for route in ("miopen", "native")
    }
    replies = {KEY: [CaseReply(taken="miopen", seconds=1e-4, first_seconds=0.01)]}
    return slowness.find(worker, RADEON, results, replies)


@pytest.mark.parametrize("compiling", [0, 1.5, 3])
@pytest.mark.parametrize(("search", "is_slow"), [(0.1, False), (1, True)])
def test_a_search_at_a_real_size_is_slow_but_compiling_is_not(compiling, search, is_slow):
    found = slow_routes(Searching(compiling, search))
    assert {key: each.reading.measure for key, each in found.items()} == (
        {KEY: "new_shape"} if is_slow else {}
    )


def test_later_probes_do_not_keep_to_the_shapes_that_miopen_has_stored():
    worker = Searching(0, 0.1)
    for _ in range(12):
        slow_routes(worker)
    assert len(worker.races) == 12
    assert len({race.shapes_skipped for race in worker.races}) > 1
