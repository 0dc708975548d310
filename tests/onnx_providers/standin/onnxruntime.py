"""A stand-in for a GPU build of onnxruntime: the real CPU provider under other names, with faults.

The JSON file that ONNX_STANDIN names maps each provider to its fault, or to a list of [options, fault].
"""

import importlib
import json
import os
import sys
from pathlib import Path

CPU = "CPUExecutionProvider"
sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
del sys.modules[__name__]
real = importlib.import_module(__name__)  # The importer hands out what it then finds in sys.modules.


def _faults():
    return json.loads(Path(os.environ["ONNX_STANDIN"]).read_text())


class Session(real.InferenceSession):
    def __init__(self, model, settings, providers):
        ((self.provider, options),) = providers
        fault = _faults()[self.provider]
        self.fault = fault if isinstance(fault, str) else next((b for a, b in fault if a == options), "raise")
        if self.fault == "absent":  # The real fall-back: this build has no such provider.
            super().__init__(model, settings, providers=providers)
            self.provider = CPU
        else:
            super().__init__(model, settings, providers=[CPU])

    def get_providers(self):
        return super().get_providers() if self.provider == CPU else [self.provider, CPU]

    def run(self, *arguments):
        if self.fault == "abort":
            os.abort()
        if self.fault in ("raise", "memory"):
            raise RuntimeError(
                "CUDNN_FE failure 8" if self.fault == "raise" else "CUDA failure 2: out of memory"
            )
        if self.fault == "retreat":
            print("EP Error: CUDNN_FE failure 8")
            self.provider = CPU
        return [
            each * {"wrong": 1.25, "nan": float("nan")}.get(self.fault, 1) for each in super().run(*arguments)
        ]

    def end_profiling(self):
        path = Path(super().end_profiling())
        profile = path.read_text()
        if self.fault != "no-nodes" and not (self.fault == "no-transpose" and "ConvTranspose" in profile):
            path.write_text(profile.replace(CPU, self.provider))
        return str(path)


real.InferenceSession = Session
real.get_available_providers = lambda: list(_faults())
