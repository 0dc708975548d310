"""Break real CPU kernels of torch in every process that has a folder on its PYTHONPATH.

environment = broken(tmp_path, Fault("aten::mkldnn_convolution", "abort"))
subprocess.run([sys.executable, "app.py"], env=environment)
"""

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple

CONV = "aten::mkldnn_convolution"
FLASH = "aten::_scaled_dot_product_flash_attention_for_cpu"


class Fault(NamedTuple):
    function: str
    mode: str
    """abort, segfault, hang, raise, refuse, missing, memory, dead, wrong, tail, nan, flaky, flood, slow or kill."""
    dtype: str | None = None
    shape: tuple | None = None
    """Of the first tensor."""
    transposed: bool | None = None
    """For aten::_convolution and aten::convolution_backward, which then fail only on their way into oneDNN."""
    larger_than: int = 0
    more_rows_than: int = 0


def broken(folder, *faults):
    """The environment of a stack with these faults. It replaces the faults that `folder` had before."""
    site = Path(folder, "faulty-site")
    site.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("fault_injector.py"), site / "sitecustomize.py")
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return os.environ | {
        "PYTHONPATH": path,
        "KERNEL_FAULTS": json.dumps([fault._asdict() for fault in faults]),
    }
