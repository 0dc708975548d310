#!/bin/bash
# Python 3.13 with a CPU torch. Run it as $XCOMPAT_RIGS/python313/bin/python.
source "$(dirname "$0")/common.sh"
start

conda_prefix "$rig" python=3.13 pip 'pytorch=2.10.0=cpu_generic*' numpy
"$rig/bin/python" -m pip install --quiet --quiet "${requirements[@]}"
finish
