#!/bin/bash
# Debian's Chromium, and Playwright to drive it.
source "$(dirname "$0")/common.sh"
need_packages chromium
start

python3 -m pip install --quiet --quiet --no-compile --target "$rig" playwright
finish
