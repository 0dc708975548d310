"""`architectures.py NAME DTYPE` checks a healthy model with random weights, and prints the result."""

import json
import sys
from pathlib import Path

import torch
from diffusers import AutoencoderKLWan, FluxTransformer2DModel, WanTransformer3DModel

import xcompat
from xcompat.records import to_json

sys.path.append(str(Path(__file__).parents[3]))
from benchmarks import workloads


def sdxl():
    return [workloads.unet(False).call, workloads.vae(False).call]


def flux():
    model = FluxTransformer2DModel(num_layers=2, num_single_layers=4).eval()
    inputs = torch.randn(1, 4096, 64), torch.randn(1, 512, 4096), torch.randn(1, 768), torch.tensor([0.5])
    places = torch.randint(64, (4096, 3)).float(), torch.zeros(512, 3)
    return [lambda: model(*inputs, *places)]


def wan():
    model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=3).eval()
    decoder, latents, text = (
        AutoencoderKLWan().eval(),
        torch.randn(1, 16, 5, 60, 104),
        torch.randn(1, 512, 4096),
    )
    timestep = torch.tensor([500])
    return [lambda: model(latents, timestep, text), lambda: decoder.decode(latents[:, :, :2])]


torch.manual_seed(0)
torch.set_default_dtype(getattr(torch, sys.argv[2]))
with torch.device("cuda"):
    calls = globals()[sys.argv[1]]()
torch.set_default_dtype(torch.float32)
with xcompat.check() as result, torch.inference_mode():
    for call in calls * 2:
        call()
print(json.dumps(to_json(result)))
