"""Records that share their methods behave as those that `dataclass` writes."""

import dataclasses
import pickle

import pytest

from xcompat.calls import Exempt, TensorSpec
from xcompat.policy.model import ActiveGuard, Decision, Flag


@pytest.mark.parametrize(
    ("record", "change"),
    [
        (TensorSpec((2, 3), "float16", offset=1), {"offset": 2}),
        (Decision("cpu", "conv2d", "float32", ("onednn",), ("native",), "it's wrong"), {"only": "small"}),
        (ActiveGuard("rnn-layout", "cuda:0", ("cudnn",), ""), {"id": "other"}),
    ],
)
def test_a_record_compares_hashes_and_prints_by_its_fields(record, change):
    values = dataclasses.asdict(record)
    plain = dataclasses.make_dataclass(type(record).__name__, values, frozen=True)(**values)
    assert (repr(record), hash(record)) == (repr(plain), hash(plain))
    assert len({record, dataclasses.replace(record), pickle.loads(pickle.dumps(record))}) == 1
    assert record not in (plain, dataclasses.astuple(record), dataclasses.replace(record, **change))


def test_a_record_stays_frozen_and_one_with_a_dict_has_no_hash():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Flag("cudnn.enabled", True, "").value = False
    with pytest.raises(TypeError, match="unhashable"):
        hash(Exempt())
