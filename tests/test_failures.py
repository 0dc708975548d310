import pytest

from xcompat.failures import classify

HINT = "\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions.\n"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("invalid device function", "missing"),
        ("invalid configuration argument", "refusal"),
        ("out of memory", "memory"),
        ("device-side assert triggered", "dead"),
    ],
)
def test_the_hint_under_every_cuda_error_does_not_change_its_kind(error, kind):
    assert classify(f"CUDA error: {error}{HINT}") == kind
