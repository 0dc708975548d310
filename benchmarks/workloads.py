"""The workloads, with random weights made on the device. Small ones are toys for the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

Call = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Workload:
    """`call` is timed in its steady state, unless there is a `series`: each of those is timed once."""

    call: Call
    series: tuple[Call, ...] = ()


def unet(small: bool, batch: int = 2) -> Workload:
    """One step of SDXL's UNet at 1024 px."""
    from diffusers import UNet2DConditionModel

    side, context = (8, 32) if small else (128, 2048)
    model = UNet2DConditionModel(
        block_out_channels=(32, 32, 64) if small else (320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=1 if small else (1, 2, 10),
        attention_head_dim=2 if small else (5, 10, 20),
        cross_attention_dim=context,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    ).eval()
    inputs = torch.randn(batch, 4, side, side), torch.tensor(500), torch.randn(batch, 77, context)
    added = {"text_embeds": torch.randn(batch, 1280), "time_ids": torch.full((batch, 6), 1024.0)}
    return Workload(lambda: model(*inputs, added_cond_kwargs=added).sample)


def vae(small: bool) -> Workload:
    """SDXL's VAE, decoding 1024 px."""
    from diffusers import AutoencoderKL

    model = AutoencoderKL(
        block_out_channels=(32,) * 4 if small else (128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    ).eval()
    latents = torch.randn((1, 4, 4, 4) if small else (1, 4, 128, 128))
    return Workload(lambda: model.decode(latents).sample)


def conv3d(small: bool) -> Workload:
    """The widest convolution of a video VAE at 480p."""
    video = torch.randn((1, 8, 3, 16, 16) if small else (1, 96, 6, 480, 832))
    return Workload(partial(nn.Conv3d(video.shape[1], video.shape[1], 3, padding=1), video))


def attention(small: bool, shape: tuple[int, ...]) -> Workload:
    operands = [torch.randn((1, 2, 256, 32) if small else shape) for _ in range(3)]
    return Workload(lambda: F.scaled_dot_product_attention(*operands))


def conv_transpose(small: bool) -> Workload:
    image = torch.randn((1, 16, 16, 16) if small else (1, 256, 256, 256))
    weight = torch.randn(image.shape[1], image.shape[1] // 2, 4, 4) / 32
    return Workload(lambda: F.conv_transpose2d(image, weight, stride=2, padding=1))


class _Resonators(nn.Module):
    """HiFi-GAN's multi-receptive-field block."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def convolution(kernel: int, dilation: int) -> list[nn.Module]:
            padding = dilation * (kernel // 2)
            return [nn.LeakyReLU(0.1), nn.Conv1d(width, width, kernel, padding=padding, dilation=dilation)]

        self.branches = nn.ModuleList(
            nn.ModuleList(
                nn.Sequential(*convolution(kernel, step), *convolution(kernel, 1)) for step in (1, 3, 5)
            )
            for kernel in (3, 7, 11)
        )

    def forward(self, sound: torch.Tensor) -> torch.Tensor:
        total = 0
        for branch in self.branches:
            hidden = sound
            for pair in branch:
                hidden = hidden + pair(hidden)
            total = total + hidden
        return total / len(self.branches)


def vocoder(small: bool) -> Workload:
    """A generator shaped like HiFi-GAN V1, making ten seconds of sound."""
    width, frames = (32, 4) if small else (512, 860)
    model = nn.Sequential(nn.Conv1d(80, width, 7, padding=3))
    for rate in (8, 8, 2, 2):
        upsample = nn.ConvTranspose1d(width, width // 2, 2 * rate, rate, rate // 2)
        width //= 2
        model.extend([nn.LeakyReLU(0.1), upsample, _Resonators(width)])
    model.extend([nn.LeakyReLU(0.1), nn.Conv1d(width, 1, 7, padding=3), nn.Tanh()])
    return Workload(partial(model, torch.randn(1, 80, frames)))


class _EncoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.expand = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, text: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(text).view(*text.shape[:2], 3, -1, 64).permute(2, 0, 3, 1, 4)
        text = text + self.merge(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return text + self.expand(text)


def text_encoder(small: bool) -> Workload:
    """A masked encoder of CLIP-L's size, over 200 lengths that it has not met."""
    width, depth, count = (64, 1, 10) if small else (768, 12, 200)
    layers = [_EncoderLayer(width) for _ in range(depth)]

    def encode(text: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        for layer in layers:
            text = layer(text, mask)
        return text

    def prompt(length: int) -> Call:
        mask = torch.ones(1, 1, length, length, dtype=torch.bool).tril()
        return partial(encode, torch.randn(1, length, width), mask)

    return Workload(prompt(16), tuple(prompt(17 + index) for index in range(count)))


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


_RECIPES = {
    "unet": (unet, torch.float16),
    "unet-batch-8": (partial(unet, batch=8), torch.float16),
    "vae": (vae, torch.bfloat16),
    "conv3d": (conv3d, torch.bfloat16),
    "image-attention": (partial(attention, shape=(1, 24, 4608, 128)), torch.float16),
    "video-attention": (partial(attention, shape=(1, 12, 32760, 128)), torch.bfloat16),
    "text-encoder": (text_encoder, torch.float16),
    "vocoder": (vocoder, torch.float16),
    "conv-transpose": (conv_transpose, torch.float16),
}


def import_needs(name: str) -> None:
    if name.startswith(("unet", "vae")):
        from diffusers import AutoencoderKL, UNet2DConditionModel  # noqa: F401


def build(name: str, small: bool) -> Workload:
    recipe, dtype = _RECIPES[name]
    import_needs(name)  # Before the defaults change, or module-level tensors would take them.
    torch.manual_seed(0)
    with torch.device("cpu" if small else "cuda"), _default_dtype(torch.float32 if small else dtype):
        return recipe(small)
