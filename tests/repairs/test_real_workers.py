"""The search with real workers and a really broken kernel. CPU torch poses as ROCm: see posing_as_rocm.py."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.faults import CONV, Fault, broken

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers must restart quickly")
SWITCH = "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM"


def posing(folder, mended_by, *faults):
    environment = broken(folder, *faults)
    site = Path(environment["PYTHONPATH"].split(":")[0])
    (site / "sitecustomize.py").rename(site / "fault_injector.py")
    shutil.copy(Path(__file__).with_name("posing_as_rocm.py"), site / "sitecustomize.py")
    return environment | {
        "STANDIN_FAULTS": environment["KERNEL_FAULTS"],
        "STANDIN_MENDED_BY": mended_by,
    }


def python(environment, *arguments):
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_a_solver_switch_that_mends_wrong_values_is_found_applied_and_undone(tmp_path, private_home):
    environment = posing(tmp_path, f"{SWITCH}=0", Fault(CONV, "wrong"))
    report, _ = python(environment, "-m", "xcompat", "probe", "--json")
    statuses = [
        {each["status"] for each in sweep["results"] if (each["op"], each["route"]) == ("conv2d", "miopen")}
        for sweep in (report, report["repaired"])
    ]
    assert ["wrong" in each for each in statuses] == [True, False]
    assert [(trial["id"], trial["kept"]) for trial in report["trials"]] == [
        ("miopen-own-database", False),
        ("miopen-no-implicit-gemm", True),
    ]
    assert not [each for each in report["policy"]["decisions"] if each["op"].startswith("conv")]

    show = f"[os.environ.get(name) for name in ({SWITCH!r}, 'MIOPEN_USER_DB_PATH')]"
    app = f"import json, os, xcompat; made = xcompat.configure(strict=True); during = {show}; made.undo()"
    (during, after), said = python(environment, "-c", f"{app}; print(json.dumps([during, {show}]))")
    assert during == ["0", str(private_home / "cache/miopen/miopen-no-implicit-gemm")]
    assert after == [None, None]
    assert "Repair miopen-no-implicit-gemm" in said


def test_configure_after_the_import_reroutes_and_names_the_better_remedy(tmp_path):
    environment = posing(tmp_path, "ROCBLAS_USE_HIPBLASLT=0", Fault("aten::addmm", "abort", "float16"))
    app = (
        "import json, os, torch, xcompat; made = xcompat.configure(strict=True);"
        "print(json.dumps([[each.routes[0] for each in made.decisions if each.op == 'linear'],"
        " os.environ.get('ROCBLAS_USE_HIPBLASLT')]))"
    )
    found, said = python(environment, "-c", app)
    assert found == [["matmul"], None]
    assert "too late" in said
    assert "`export ROCBLAS_USE_HIPBLASLT=0`" in said
