"""Valid calls that go wrong on a healthy H100 with torch 2.11's default settings."""

import copy

import torch
from harness import assert_close, device, main
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

attend = F.scaled_dot_product_attention


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape).to(device(), dtype)


def wide(tensor):
    return tensor.detach().cpu().double() if tensor.is_floating_point() else tensor.cpu()


def compare(function, *operands, run=None):
    assert_close("the output", (run or function)(*operands), function(*map(wide, operands)).detach())


def _multihead(prepare):
    layer, tokens = nn.MultiheadAttention(64, 4).half(), randn(32, 2, 64)
    mask = nn.Transformer.generate_square_subsequent_mask(32)
    expected = copy.deepcopy(layer).double()(*[wide(tokens)] * 3, attn_mask=mask.double())[0].detach()
    found = prepare(layer.to(device()))(*[tokens] * 3, attn_mask=mask.to(device()), need_weights=False)[0]
    assert_close("the output", found, expected)


def float32_mask():
    _multihead(lambda layer: layer)


def sliced_heads():
    compare(attend, *(randn(2, 8, 128, 68)[..., :64] for _ in range(3)))


def _at_offset_one():
    return [randn(2 * 8 * 128 * 64 + 1)[1:].view(2, 8, 128, 64) for _ in range(3)]


def storage_offset():
    compare(attend, *_at_offset_one())


def mask_broadcast_over_keys():
    compare(attend, *(randn(2, 8, 128, 64) for _ in range(3)), randn(2, 1, 128, 1))


def _with_hidden_rows():
    mask = randn(2, 1, 128, 128) > 0
    mask[:, :, ::3] = False
    return *(randn(2, 8, 128, 64) for _ in range(3)), mask


def fully_masked_rows():
    compare(attend, *_with_hidden_rows())


def many_heads():
    compare(attend, *(randn(1, 65536, 10, 16, dtype=torch.float32) for _ in range(3)))


def empty_batch():
    assert attend(*[randn(0, 8, 128, 64)] * 3).shape == (0, 8, 128, 64)


def negative_logits_backward():
    query, key = (randn(1, 1, 704, 64, dtype=torch.bfloat16) * 0.1 + shift for shift in (3.9, -3.9))
    value, mask = (
        randn(1, 1, 704, 64, dtype=torch.bfloat16),
        torch.ones(704, 704, device=device()).tril().bool(),
    )

    def gradients(*operands):
        leaves = [each.requires_grad_() for each in operands[:3]]
        return torch.autograd.grad(attend(*leaves, operands[3]).square().sum(), leaves)

    found, expected = gradients(query, key, value, mask), gradients(*map(wide, (query, key, value, mask)))
    # The query's gradient is a small difference of large terms, which bfloat16 blurs on every backend.
    for name, got, right, tolerance in zip("qkv", found, expected, (0.5, 0.05, 0.05), strict=True):
        assert_close(f"the gradient of {name}", got, right, tolerance)


def many_grids():
    operands = randn(65536, 1, 4, 4, dtype=torch.float32), randn(65536, 2, 2, 2, dtype=torch.float32)
    compare(lambda image, grid: F.grid_sample(image, grid, align_corners=True), *operands)


def long_gru():
    layer, steps = nn.GRU(4, 4), randn(70000, 1, 4, dtype=torch.float32)
    with torch.no_grad():
        expected = copy.deepcopy(layer).double()(wide(steps))[0]
        assert_close("the output", layer.to(device())(steps)[0], expected)


def inside_the_apps_block():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION]):
        found = attend(*(operands := _at_offset_one()))
    assert_close("the output", found, attend(*map(wide, operands)))


def compiled():
    for mode in (torch.enable_grad, torch.inference_mode):
        torch.compiler.reset()
        with mode():
            _multihead(torch.compile)
            compare(attend, *_with_hidden_rows(), run=torch.compile(lambda *operands: attend(*operands)))

            def views(flat):
                return attend(*[(flat * 2)[1:].view(2, 8, 128, 64)] * 3)

            compare(views, randn(2 * 8 * 128 * 64 + 1) / 2, run=torch.compile(views))


if __name__ == "__main__":
    main(
        *(
            float32_mask,
            sliced_heads,
            storage_offset,
            mask_broadcast_over_keys,
            fully_masked_rows,
            many_heads,
        ),
        *(empty_batch, negative_logits_backward, many_grids, long_gru, inside_the_apps_block, compiled),
    )
