"""An app that switches cuDNN and fused attention off, as on a Radeon. It prints which Triton kernels ran."""

import torch
from torch.nn import functional as F

torch.backends.cudnn.enabled = False
for backend in ("cudnn", "flash", "mem_efficient"):
    getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)

image, weight, tokens = (
    torch.randn(shape, device="cuda", dtype=torch.float16)
    for shape in ((1, 256, 256, 256), (256, 256, 3, 3), (2, 10, 4096, 64))
)
with torch.profiler.profile() as profile:
    F.conv2d(image, weight, padding=1)
    F.scaled_dot_product_attention(tokens, tokens, tokens)
    torch.cuda.synchronize()
print(*sorted({event.name for event in profile.events()} & {"_attend", "_convolve"}))
