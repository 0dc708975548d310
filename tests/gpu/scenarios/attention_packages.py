"""The real SageAttention and xformers. xformers fails where torch's fused kernels do, or if built for another torch."""

import torch
from harness import assert_close, main


def _operands_and_result(head):
    query, key, value = torch.randn(3, 2, 4, 500, head, device="cuda", dtype=torch.float16)
    scores = query.cpu().double() @ key.cpu().double().mT / head**0.5
    return (query, key, value), scores.softmax(-1) @ value.cpu().double()


def sage():
    from sageattention import sageattn

    operands, right = _operands_and_result(64)
    assert_close("the output", sageattn(*operands), right, 0.05)


def sage_with_a_head_that_it_refuses():
    from sageattention import sageattn

    operands, right = _operands_and_result(160)
    assert_close("the output", sageattn(*operands), right)


def xformers():
    from xformers.ops import memory_efficient_attention

    operands, right = _operands_and_result(64)
    output = memory_efficient_attention(*(each.transpose(1, 2) for each in operands))
    assert_close("the output", output.transpose(1, 2), right)


if __name__ == "__main__":
    main(sage, sage_with_a_head_that_it_refuses, xformers)
