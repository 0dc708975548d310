"""Stable Diffusion web UI, Forge and SD.Next run this, when this folder is in their extensions."""

import os
import runpy

runpy.run_path(os.path.join(os.path.dirname(os.path.abspath(__file__)), "prestartup_script.py"))
