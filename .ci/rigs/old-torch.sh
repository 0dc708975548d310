#!/bin/bash
# The oldest supported torch on the oldest supported Python. Run it as $XCOMPAT_RIGS/old-torch/bin/python.
source "$(dirname "$0")/common.sh"
start

conda_prefix "$rig" python=3.10 pip 'pytorch=2.1.2=cpu_generic*' 'numpy<2'
"$rig/bin/python" -m pip install --quiet --quiet "${requirements[@]}"
finish
