"""The machine and its findings, as `detect` and `probe` show them."""

from rich.console import Console

from xcompat import fixes
from xcompat.detection.model import RUNTIME_WORDS, Device, Environment
from xcompat.text import printable

_SYSTEMS = {"linux": "Linux", "windows": "Windows", "wsl": "WSL", "macos": "macOS"}
_LIBRARIES = {
    "cuda-driver": "CUDA driver API",
    "zluda": "ZLUDA by",
    "hip": "HIP",
    "cudnn": "cuDNN",
    "cublas": "cuBLAS",
    "miopen": "MIOpen",
    "rocblas": "rocBLAS",
}


def _device(device: Device) -> str:
    details = [
        device.architecture,
        device.memory_bytes and f"{device.memory_bytes / 2**30:.0f} GiB",
        device.integrated and "integrated",
        device.id is None and "not used by this torch",
    ]
    return ", ".join([device.name, *(str(detail) for detail in details if detail)])


def _rows(environment: Environment) -> list[tuple[str, str]]:
    torch = f"torch {environment.torch.version}" if environment.torch else "no torch"
    rows = [("System", f"{_SYSTEMS[environment.os]}, Python {environment.python}, {torch}")]
    driver = f", driver {environment.driver}" if environment.driver and environment.runtime != "cpu" else ""
    rows.append(("Runs on", RUNTIME_WORDS[environment.runtime] + driver))
    for device in environment.devices:
        if device.id != "cpu" or environment.runtime == "cpu":
            rows.append((device.id or "GPU", _device(device)))
    known = ((words, environment.library(name)) for name, words in _LIBRARIES.items())
    if versions := [f"{words} {library.version}" for words, library in known if library and library.version]:
        rows.append(("Libraries", ", ".join(versions)))
    return rows


def print_machine(console: Console, environment: Environment, python: str | None = None) -> None:
    # The terminal wraps long lines itself, so that a command can be copied in one piece.
    system, *rest = _rows(environment)
    for label, text in (system, *([("Python", python)] if python else []), *rest):
        console.print(printable(f"{label:<10} {text}"), soft_wrap=True)
    for finding in environment.findings:
        console.print()
        console.print(printable(f"Problem    {finding.problem}"), style="yellow", soft_wrap=True)
        where = [fixes.where_variables_go(environment.os)] * bool(fixes.ASSIGNMENT.search(finding.fix))
        console.print(printable(" ".join([f"Fix        {finding.fix}", *where])), soft_wrap=True)
