"""The fused backends' backward kernels, which can refuse a call whose forward pass they took."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from xcompat.calls import Call
from xcompat.ops import private
from xcompat.ops.attention import kernels
from xcompat.ops.attention.kernels import Attention
from xcompat.ops.attention.operation import SCORES_AT_ONCE, AttentionOperation
from xcompat.ops.operation import Operation, Values

_BACKENDS = {
    "aten::_scaled_dot_product_cudnn_attention_backward": "cudnn",
    "aten::_scaled_dot_product_flash_attention_backward": "flash",
    "aten::_scaled_dot_product_efficient_attention_backward": "efficient",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": "flash",
}


class AttentionBackward(Operation[Values]):
    functions = tuple(_BACKENDS) if private.CAN_WRAP_KERNELS else ()
    ops = ("sdpa_backward",)
    may_refuse = True

    def __init__(self, function: str, device_type: str) -> None:
        super().__init__(function, device_type)
        self._forward = AttentionOperation(AttentionOperation.functions[0], device_type)

    def _named(self, args: Values) -> dict[str, Any]:
        return {parameter.name: value for parameter, value in zip(self.parameters, args, strict=True)}

    def _attention(self, args: Values) -> Attention:
        named = self._named(args)
        query, key, value = args[1:4]
        mask, grouped = named.get("attn_bias", named.get("attn_mask")), query.shape[1] != key.shape[1]
        return Attention(
            query, key, value, mask, named["dropout_p"], named["is_causal"], named["scale"], grouped
        )

    def is_valid(self, args: Values) -> bool:
        return bool(args[1].dim() == 4)

    def taken(self, args: Values) -> str:
        return _BACKENDS[self.function]

    def accepts(self, route: str, args: Values) -> bool:
        """Only the backend itself knows which weights its dropout removed."""
        learns_mask = self._named(args).get("grad_input_mask", [False])[-1]
        return route == "chunked" and not self._attention(args).dropout and not learns_mask

    def run(self, route: str, args: Values, taken: str) -> Any:
        if route == taken:
            return self.stock(args)
        found = kernels.gradients(self._attention(args), args[0], SCORES_AT_ONCE)
        gradients = [torch.empty_like(like).copy_(each) for each, like in zip(found, args[1:4], strict=True)]
        return (*gradients, None) if taken == "efficient" else tuple(gradients)

    def describe(self, args: Values) -> Call:
        """As the attention call that led here, which is what another process can make again."""
        call = self._forward.describe(self._attention(args))
        tensors = {name: replace(spec, needs_grad=name != "attn_mask") for name, spec in call.tensors.items()}
        return replace(call, op=self.ops[0], tensors=tensors)
