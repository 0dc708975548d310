"""An app with no `__main__` guard: conv, transposed conv and attention, forward and backward.

It prints how far it is from float64. With the argument 'protected' it calls configure() first.
"""

import copy
import json
import sys

policy = __import__("xcompat").configure(strict=True) if "protected" in sys.argv else None

import torch  # noqa: E402
from torch import nn  # noqa: E402


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(8, 32, 3, stride=2, padding=1)
        self.up = nn.ConvTranspose2d(32, 8, 4, stride=2, padding=1)

    def forward(self, image):
        features = self.down(image)
        heads = features.flatten(2).unflatten(1, (2, 16)).transpose(2, 3).contiguous()
        attended = nn.functional.scaled_dot_product_attention(heads, heads, heads)
        return self.up(attended.transpose(2, 3).reshape_as(features))


def outputs(model, image):
    image = image.clone().requires_grad_()
    output = model(image)
    return [output.detach(), *torch.autograd.grad(output.square().sum(), [image, *model.parameters()])]


torch.manual_seed(0)
model, image = Model(), torch.randn(2, 8, 20, 20)
expected = outputs(copy.deepcopy(model).double(), image.double())
print("ready", flush=True)
pairs = zip(outputs(model, image), expected, strict=True)
error = max(float(((got - right).abs().max() / right.abs().max()).nan_to_num(1e9)) for got, right in pairs)
print(json.dumps({"error": error, "policy": str(policy)}))
