"""A sitecustomize that breaks the kernels listed in KERNEL_FAULTS once torch is imported. See faults.py."""

import importlib.machinery
import itertools
import json
import os
import sys
import time

_calls = itertools.count()
_libraries = []
_ERRORS = {
    "raise": "the kernel is broken",
    "refuse": "GET was unable to find an engine to execute this computation",
    "missing": "HIP error: invalid device function",
    "memory": "CUDA out of memory. Tried to allocate 2.00 GiB",
    "dead": "CUDA error: an illegal memory access was encountered",
}


def _faults():
    """PASSING_FAULTS names a file of further faults, which can change while the stack's key does not."""
    faults = json.loads(os.environ.get("KERNEL_FAULTS", "[]"))
    if passing := os.environ.get("PASSING_FAULTS"):
        with open(passing) as file:
            faults += json.load(file)
    return faults


def _strike(mode):
    if mode and (passing := os.environ.get("PASSING_FAULTS")):
        with open(f"{passing}.struck", "a") as log:
            print(mode, file=log)
    if mode == "flood":
        for _ in range(2000):
            os.write(1, b"x" * 4096)
            os.write(2, b"FATAL: kernel is for sm80-sm100, but was built for sm37\n" * 70)
    elif mode == "abort":
        os.write(2, b"[ZLUDA] Unknown descriptor type: 12\n" + b"   0: a frame of the backtrace\n" * 400)
        os.abort()
    elif mode == "segfault":
        import faulthandler

        faulthandler._read_null()
    elif mode == "kill":
        os.kill(os.getpid(), 9)
    elif mode in ("hang", "slow"):
        time.sleep(3600 if mode == "hang" else 0.03)
    elif mode in _ERRORS:
        raise RuntimeError(_ERRORS[mode])


def _applies(torch, fault, args):
    first = args[0][0] if isinstance(args[0], list) else args[0]
    if fault["transposed"] is not None:
        backward = fault["function"] == "aten::convolution_backward"
        conv = (args[1], args[2], None, *args[4:10]) if backward else args[:9]
        on_onednn = torch._C._select_conv_backend(*conv).name.startswith(("Mkldnn", "???"))
        if conv[6] != fault["transposed"] or not on_onednn:
            return False
    return (
        first.dtype != torch.float64
        and (first.is_floating_point() or first.is_complex() or fault["mode"] not in ("wrong", "nan", "tail"))
        and fault["dtype"] in (None, str(first.dtype).removeprefix("torch."))
        and fault["shape"] in (None, list(first.shape))
        and first.numel() > fault["larger_than"]
        and (first.shape or [1])[0] > fault["more_rows_than"]
    )


def _break(torch, function, faults):
    name, _, variant = function.removeprefix("aten::").partition(".")
    op = getattr(getattr(torch.ops.aten, name), variant or "default")
    keys = torch._C.DispatchKey
    if not torch._C._dispatch_has_kernel_for_dispatch_key(function, "CPU"):

        def original(*args, **kwargs):
            return op._op_dk(keys.CompositeExplicitAutograd, *args, **kwargs)
    elif hasattr(torch.library, "get_kernel"):
        kernel = torch.library.get_kernel(op, "CPU")

        def original(*args, **kwargs):
            return kernel.call_boxed(torch._C.DispatchKeySet(keys.CPU), *args, **kwargs)
    else:
        original = None  # Out of reach on this torch, so only unconditional deaths can be injected.

    def faulty(*args, **kwargs):
        mode = next((fault["mode"] for fault in faults if _applies(torch, fault, args)), None)
        _strike(mode)
        if function.endswith(".Tensor") and isinstance(args[1], (int, float)):  # It came as a tensor.
            args = args[0], torch.tensor(args[1], dtype=torch.result_type(*args[:2])), *args[2:]
        result = original(*args, **kwargs)
        if mode in ("wrong", "nan", "tail") or (mode == "flaky" and next(_calls) % 2):
            first = next(each for each in result if each is not None) if isinstance(result, tuple) else result
            if mode == "tail":
                first[(-1,) * (first.dim() - 1)][-3:] = 1 + first.abs().max().item()
            else:
                first.mul_(float("nan") if mode == "nan" else 1.25)
        return result

    import warnings

    _libraries.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _libraries[-1].impl(function.removeprefix("aten::"), faulty, "CPU")


class _AfterTorch:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            load = spec.loader.exec_module

            def exec_module(module):
                load(module)
                faults = _faults()
                for function in dict.fromkeys(fault["function"] for fault in faults):
                    _break(module, function, [fault for fault in faults if fault["function"] == function])

            spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _AfterTorch())
