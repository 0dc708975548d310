"""Healthy kernels under real weights, which have outliers, masks and ties that random ones lack."""

import pytest
import torch

import xcompat

pytestmark = [pytest.mark.rig, pytest.mark.usefixtures("configured")]


def inputs(name):
    tokens = torch.randint(100, 5000, (2, 24))
    mask = torch.ones(2, 24, dtype=torch.long).tril(12)
    if "resnet" in name:
        return {"pixel_values": torch.randn(2, 3, 224, 224)}, torch.tensor([1, 7])
    if "whisper" in name:
        return {"input_features": torch.randn(1, 80, 3000) / 2}, tokens[:1]
    return {"input_ids": tokens, "attention_mask": mask.flip(-1) if "gpt" in name else mask}, tokens


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("openai/whisper-tiny", "SpeechSeq2Seq"),
        ("microsoft/resnet-50", "ImageClassification"),
        ("google-t5/t5-small", "Seq2SeqLM"),
        ("distilbert/distilgpt2", "CausalLM"),
    ],
)
def test_no_false_alarm_in_inference_or_training(name, kind):
    transformers = pytest.importorskip("transformers", reason="needs transformers and the model hub")
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
    torch.manual_seed(0)
    given, labels = inputs(name)
    with xcompat.check() as result:
        with torch.inference_mode():
            model(**given) if "resnet" in name else model.generate(**given, max_new_tokens=4)
        model.train()(**given, labels=labels).loss.backward()
        torch.optim.AdamW(model.parameters()).step()
    assert result.findings == [] and result.compared > 100
    assert not [reason for reason in result.unchecked if "failed" in reason]
