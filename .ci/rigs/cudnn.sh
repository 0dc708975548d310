#!/bin/bash
# NVIDIA's real cuDNN, whose descriptors need no GPU. Put $XCOMPAT_RIGS/cudnn on PYTHONPATH.
source "$(dirname "$0")/common.sh"
start

python3 -m pip install --quiet --quiet --no-deps --target "$rig" nvidia-cudnn-cu13==9.19.0.56
test -f "$rig/nvidia/cudnn/lib/libcudnn.so.9" # Without it the tests would only skip.
finish
