"""Light stand-ins in torch.nn.functional, for convolution and attention where no kernel must be kept away.

A Python kernel in the dispatcher costs a model that is bound by launches about a tenth of its time. A tripwire
only recognises calls that were harmless before, and brings the dispatcher's kernel in when it meets something
that it cannot handle from above: a refusal, a convolution to reroute, a tensor subclass, torch.compile, or a
faulty attention backend that is switched back on.
"""

from __future__ import annotations

import inspect

import torch
import torch.nn.functional as F

from xcompat.routing.tripwires.attention import AttentionTripwire
from xcompat.routing.tripwires.base import Tripwires
from xcompat.routing.tripwires.convolution import ConvolutionTripwires

_KINDS: dict[str, type[Tripwires]] = {
    "aten::_convolution": ConvolutionTripwires,
    "aten::scaled_dot_product_attention": AttentionTripwire,
}


def kind_for(function: str) -> type[Tripwires] | None:
    """None where the app has replaced a function already, since it may later put torch's own back."""
    kind = _KINDS.get(function)
    if kind is None or not hasattr(torch, "get_autocast_dtype"):  # torch 2.4 has all that they use.
        return None
    return kind if all(inspect.isbuiltin(getattr(F, name)) for name in kind.names) else None
