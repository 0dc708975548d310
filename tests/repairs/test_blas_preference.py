"""`hipblaslt-off` also sets torch's own preference, which a CPU build keeps too."""

import pytest
import torch
from support.policies import installed

from xcompat.policy.model import Repair
from xcompat.probing.repairs import candidates
from xcompat.probing.setups import Setup


@pytest.mark.skipif(not hasattr(torch._C, "_BlasBackend"), reason="torch has no such preference before 2.4")
def test_the_repair_turns_the_preference_off_and_undo_restores_it():
    (candidate,) = [each for each in candidates() if each.id == "hipblaslt-off"]
    preferred = torch.backends.cuda.preferred_blas_library
    before = preferred()
    with installed(repairs=(Repair(candidate.id, Setup(flags=candidate.flags), "synthetic"),)):
        assert preferred() == torch._C._BlasBackend.Cublas
    assert preferred() == before
