"""Whether a transposed convolution reaches the descriptor type that the interposer delays."""

import os
import tempfile

import torch
from harness import assert_close, device, main
from torch.nn import functional as F


def avoids_the_delay():
    image, weight = torch.randn(1, 64, 32, 32).half(), torch.randn(64, 32, 4, 4).half()
    with tempfile.NamedTemporaryFile("r") as log:
        os.environ["CUDNN_FAULTS_LOG"] = log.name
        actual = F.conv_transpose2d(image.to(device()), weight.to(device()), stride=2)
        assert os.environ["CUDNN_FAULTS"].partition("=")[0] not in log.read().split(), "it met the delay"
    assert_close("the output", actual, F.conv_transpose2d(image.double(), weight.double(), stride=2))


if __name__ == "__main__":
    main(avoids_the_delay)
