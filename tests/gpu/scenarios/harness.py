"""Runs a scenario's checks, each in a fork made before CUDA starts, so that a death spoils no other.

    python SCENARIO.py stock|xcompat|unaware [--only CHECK] [--limit SECONDS]

prints a JSON line [check, "ok" or what went wrong] for each. With no GPU the checks run on the CPU.
"""

import argparse
import json
import os
import signal
import sys
import traceback

import torch


def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def assert_close(name, actual, expected, tolerance=1e-2):
    assert actual.shape == expected.shape, f"{name} has the shape {actual.shape}"
    error = float((actual.detach().cpu().double() - expected).norm() / expected.norm())
    assert error <= tolerance, f"{name} is off by {error:.2g}"


def _outcome(check, mode, limit):
    try:
        if mode == "unaware":  # The interposer has read it: the fault strikes here, but not in the probe.
            del os.environ["CUDNN_FAULTS"]
        if mode != "stock":
            import xcompat

            xcompat.configure(strict=True)
        torch.manual_seed(0)
        signal.alarm(limit)
        check()
    except Exception as error:
        traceback.print_exc(limit=-4)
        return f"{type(error).__name__}: {error}"[:400]
    return "ok"


def main(*checks):
    parser = argparse.ArgumentParser()
    parser.add_argument("mode", choices=["stock", "xcompat", "unaware"])
    parser.add_argument("--only", action="append", choices=[check.__name__ for check in checks])
    parser.add_argument("--limit", type=int, default=120)
    options = parser.parse_args()
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for check in checks:
        if options.only and check.__name__ not in options.only:
            continue
        if not (pid := os.fork()):
            print(json.dumps([check.__name__, _outcome(check, options.mode, options.limit)]), file=results)
            sys.stdout.flush()
            os._exit(0)
        if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            death = signal.Signals(-code).name if code < 0 else f"exit code {code}"
            print(json.dumps([check.__name__, death]), file=results)
