"""An app that knows nothing of xcompat: transformers' CLIP text encoder, with random weights."""

import torch
from harness import assert_close, device
from transformers import CLIPTextConfig, CLIPTextModel

torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
config = CLIPTextConfig(vocab_size=1000, bos_token_id=0, eos_token_id=2, initializer_factor=2.0, **sizes)
encoder = CLIPTextModel(config).eval().half()
tokens = torch.randint(3, 1000, (2, 77))
mask = (torch.arange(77) < torch.tensor([[77], [20]])).long()

actual = encoder.to(device())(tokens.to(device()), mask.to(device())).last_hidden_state
assert_close("the encoding", actual, encoder.cpu().double()(tokens, mask).last_hidden_state)
print("matches float64")
