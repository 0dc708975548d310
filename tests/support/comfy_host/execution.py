"""A prompt is a node's name and its text. As in ComfyUI, a node that has run is not run again."""

import traceback

import torch
from torch.nn import functional


class Decode:
    RETURN_TYPES = ("IMAGE",)

    def run(self, text):
        torch.manual_seed(0)
        latent, weight = torch.randn(2, 8, 37, 37), torch.randn(8, 8, 3, 3)
        return (functional.conv2d(latent, weight),)


class Attend:
    RETURN_TYPES = ("LATENT",)

    def run(self, text):
        heads = torch.ones(1, 2, 16, 16)
        return ({"samples": functional.scaled_dot_product_attention(heads, heads, heads)},)


class Fail:
    def run(self, text):
        raise RuntimeError(text)


def merge_result_data(results, obj):
    return [list(each) for each in zip(*results, strict=True)]


class PromptExecutor:
    def __init__(self):
        self.reset()

    def reset(self):
        self.cache, self.status_messages = {}, []

    def execute(self, node, text):
        self.status_messages, obj = [], globals()[node]()
        try:
            if (node, text) not in self.cache:
                with torch.inference_mode():
                    self.cache[node, text] = merge_result_data([obj.run(text)], obj)
        except RuntimeError as error:
            failure = {"exception_type": "RuntimeError", "exception_message": str(error), "node_type": node}
            frames = traceback.format_tb(error.__traceback__)
            self.status_messages.append(("execution_error", failure | {"traceback": frames}))
            return None
        ((made,),) = self.cache[node, text]
        return made["samples"] if isinstance(made, dict) else made
