"""Measurements of xcompat against stock torch and the apps' policies: `python -m benchmarks --help`."""
