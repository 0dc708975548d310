"""The fused backends' backward kernels, which can refuse a call whose forward pass they took."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from xcompat.calls import Call
from xcompat.ops.attention import BACKWARD_BACKENDS, GRADIENTS, kernels
from xcompat.ops.attention.kernels import Attention
from xcompat.ops.attention.routes import BYTES_PER_SCORE, SCORE_BYTES
from xcompat.ops.operation import Operation, Values, operation_for
from xcompat.ops.route import TORCHS_OWN, Route, Run

if TYPE_CHECKING:
    from xcompat.ops.axes import Axes


class _InChunks(Route):
    def objections(self, operation: AttentionBackward, args: Values) -> Iterator[str]:
        if operation.attention(args).dropout:
            yield "only the backend knows which weights its dropout removed"
        if operation.named(args).get("grad_input_mask", [False])[-1]:
            yield "the mask needs a gradient"

    def kernel(self, operation: AttentionBackward, like: Values, budget: int | None) -> Run:
        def run(args: Values) -> Values:
            found = kernels.gradients(operation.attention(args), args[0], SCORE_BYTES // BYTES_PER_SCORE)
            gradients = [torch.empty_like(old).copy_(new) for new, old in zip(found, args[1:4], strict=True)]
            return (*gradients, None) if operation.taken(args) == "efficient" else tuple(gradients)

        return run


class AttentionBackward(Operation[Values]):
    overloads = GRADIENTS
    routes = {"chunked": _InChunks()}

    def attention(self, args: Values) -> Attention:
        named = self.named(args)
        query, key, value = args[1:4]
        mask, grouped = named.get("attn_bias", named.get("attn_mask")), query.shape[1] != key.shape[1]
        return Attention(
            query, key, value, mask, named["dropout_p"], named["is_causal"], named["scale"], grouped
        )

    def is_valid(self, args: Values) -> bool:
        return bool(args[1].dim() == 4)

    def taken(self, args: Values) -> str:
        return BACKWARD_BACKENDS[self.function]

    def axes(self, args: Values) -> Axes:
        from xcompat.ops.axes import labelled

        named = self.named(args)
        by_head = dict.fromkeys(
            ("grad_out", "grad_out_", "query", "key", "value", "attn_bias", "attn_mask", "out"), "ab.."
        )
        return labelled(named, by_head, "ab..")

    def exact(self, args: Values) -> Any:
        return kernels.gradients(self.attention(args), args[0], SCORE_BYTES // BYTES_PER_SCORE)

    def route(self, name: str) -> Route:
        """Its operands include a backend's own buffers, which no other dtype or device can read."""
        return self.routes.get(name, TORCHS_OWN)

    def describe(self, args: Values) -> Call:
        """As the attention call that led here, which is what another process can make again."""
        call = operation_for("aten::scaled_dot_product_attention", self.device_type).describe(
            self.attention(args)
        )
        tensors = {name: replace(spec, needs_grad=name != "attn_mask") for name, spec in call.tensors.items()}
        return replace(call, op=self.ops[0], tensors=tensors)
