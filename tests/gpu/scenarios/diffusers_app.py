"""An app that knows nothing of xcompat: a tiny Stable Diffusion pipeline, with random weights."""

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from harness import assert_close, device

torch.manual_seed(0)
unet = UNet2DConditionModel(
    sample_size=16,
    block_out_channels=(64, 128),
    layers_per_block=1,
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    cross_attention_dim=64,
    attention_head_dim=2,
)
vae = AutoencoderKL(
    block_out_channels=(32, 64),
    down_block_types=("DownEncoderBlock2D",) * 2,
    up_block_types=("UpDecoderBlock2D",) * 2,
)
pipeline = StableDiffusionPipeline(
    vae=vae.half(),
    unet=unet.half(),
    scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
    text_encoder=None,
    tokenizer=None,
    safety_checker=None,
    feature_extractor=None,
    requires_safety_checker=False,
)
pipeline.set_progress_bar_config(disable=True)
prompt, negative = torch.randn(2, 1, 77, 64).half()
inputs = {
    "prompt_embeds": prompt,
    "negative_prompt_embeds": negative,
    "latents": torch.randn(1, 4, 16, 16).half(),
}


def generate(*place):
    pipeline.to(*place)
    moved = {name: tensor.to(*place) for name, tensor in inputs.items()}
    return pipeline(**moved, num_inference_steps=2, guidance_scale=2, output_type="pt").images - 0.5


assert_close("the image", generate(device(), torch.float16), generate("cpu", torch.float64), tolerance=3e-2)
print("matches float64")
