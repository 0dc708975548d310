"""They have one kernel in torch, and are intercepted only where the probe found it broken."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from xcompat.ops.fourier import FOURIER, SHORT_TIME
from xcompat.ops.operation import Operation, Values
from xcompat.ops.route import ELSEWHERE, TORCHS_OWN, map_tensors


class _Transform(Operation[Values]):
    routes = {"native": TORCHS_OWN, **ELSEWHERE}

    def layout(self, like: Values, taken: str) -> Callable[[Tensor], Tensor]:
        """cuFFT orders a real transform's axes otherwise than the CPU's library. torch's meta kernels know how."""
        if not like[0].is_cuda or self.function == "aten::_fft_c2c":
            return super().layout(like, taken)
        try:
            model = self.enter(map_tensors(lambda each: each.detach().to("meta"), like))
        except RuntimeError:  # istft reads the window's values.
            return super().layout(like, taken)
        return lambda output: output.new_empty_strided(model.shape, model.stride()).copy_(output)


class Fourier(_Transform):
    overloads = FOURIER

    def original_on_old_torch(self, *args: Any, **kwargs: Any) -> Any:
        # Some `out` twins of the transforms call the overridden op; the CPU's kernel is in reach of a GPU's.
        if self.device_type == "cpu":
            return super().original_on_old_torch(*args, **kwargs)
        return self.run("cpu", self.parse(args, kwargs), "native")


class ShortTimeFourier(_Transform):
    overloads = SHORT_TIME


OPERATIONS = (Fourier, ShortTimeFourier)
