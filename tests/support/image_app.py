"""An app that knows nothing of xcompat: `image_app.py [train] SIDE...` says whether each result is right.

Like ComfyUI, it computes on a thread of its own. `image_app.py trace` lists the kernels that it reaches.
"""

import copy
import json
import sys
import threading

import torch
from torch import nn


class Painter(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1, padding_mode="reflect"),
            nn.GroupNorm(4, 32),
            nn.SiLU(),
            nn.AvgPool2d(2),
        )
        self.middle = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True, norm_first=True)
        self.decoder = nn.Sequential(
            nn.Upsample(scale_factor=2), nn.LeakyReLU(0.1, True), nn.Conv2d(32, 3, 1), nn.Tanh()
        )

    def forward(self, image):
        latent = self.encoder(image)
        tokens = self.middle(latent.flatten(2).mT.reshape(-1, latent.shape[-1], 32)).softmax(-1) * 32
        return self.decoder(torch.cat([tokens.view(2, -1, 32).mT.view_as(latent)[:, :16], latent[:, 16:]], 1))


def result(model, image, trains):
    if not trains:
        with torch.inference_mode():
            return model(image)
    return torch.autograd.grad(model(image).sum(), model.encoder[0].weight)[0]


def paint(sides, trains):
    torch.manual_seed(0)
    model = Painter()
    exact = copy.deepcopy(model).double()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = False
    model.to(device)
    for side in sides:
        image = torch.randn(2, 3, side, side)
        got, wanted = (
            result(model, image.to(device), trains).cpu().double(),
            result(exact, image.double(), trains),
        )
        print("right" if (got - wanted).abs().max() < 1e-3 * wanted.abs().max() else "wrong", flush=True)


def trace():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Trace(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name, first = (
                op.name(),
                args[0][0] if args and isinstance(args[0], list) else next(iter(args), None),
            )
            has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
            if has_kernel and not op.is_view and torch.is_tensor(first) and first.numel() > 1000:
                names[name] = None
            return op(*args, **(kwargs or {}))

    names, model, image = {}, Painter(), torch.randn(2, 3, 24, 24)
    with Trace():
        result(model, image, True)
    return list(names)


if __name__ == "__main__":
    if sys.argv[1] == "trace":
        print(json.dumps(trace()))
    else:
        sizes = [int(each) for each in sys.argv[1:] if each.isdigit()]
        worker = threading.Thread(target=paint, args=(sizes, "train" in sys.argv))
        worker.start()
        worker.join()
