"""A small model with convolution, transposed convolution and attention, against float64."""

import copy

import torch
from harness import assert_close, device, main
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(8, 32, 3, padding=1)
        self.down = nn.Conv2d(32, 128, 3, stride=2, padding=1)
        self.project = nn.Linear(128, 3 * 128, bias=False)
        self.up = nn.ConvTranspose2d(128, 8, 4, stride=2, padding=1)
        self.register_buffer("mask", torch.ones(256, 256, dtype=torch.bool).tril(16))

    def forward(self, image):
        hidden = self.down(F.silu(self.first(image)))
        tokens = 8 * hidden.flatten(2).transpose(1, 2)  # Large enough that attention is not a plain mean.
        q, k, v = self.project(tokens).view(-1, 256, 3, 2, 64).permute(2, 0, 3, 1, 4).contiguous().unbind(0)
        mixed = F.scaled_dot_product_attention(q, k, v) + F.scaled_dot_product_attention(q, k, v, self.mask)
        return self.up(mixed.transpose(2, 3).reshape(-1, 128, 16, 16))


class Trial:
    """The model and an input on the device, and what float64 makes of the same numbers."""

    def __init__(self, dtype=torch.float16):
        model = Model().to(dtype)
        image, upstream = torch.randn(2, 2, 8, 32, 32).to(dtype)
        exact = copy.deepcopy(model).double()
        self.expected = self._step(exact, image.double().requires_grad_(), upstream.double())
        self.names = ["the output", "the input's gradient", *(name for name, _ in model.named_parameters())]
        self.model = model.to(device())
        self.image = image.to(device()).requires_grad_()
        self.upstream = upstream.to(device())

    @staticmethod
    def _step(model, image, upstream):
        output = model(image)
        gradients = torch.autograd.grad(output, [image, *model.parameters()], upstream.to(output.dtype))
        return [output.detach(), *gradients]

    def step(self, model=None):
        return self._step(self.model if model is None else model, self.image, self.upstream)

    def verify(self, results):
        for name, actual, expected in zip(self.names, results, self.expected, strict=True):
            assert_close(f"{name} in {actual.dtype}", actual, expected)

    def run(self, model=None):
        self.verify(self.step(model))


def forward_and_backward():
    for dtype in (torch.float16, torch.float32):
        Trial(dtype).run()


if __name__ == "__main__":
    main(forward_and_backward)
