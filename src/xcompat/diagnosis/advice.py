"""A signature's fix, as something to type on the log's system and in its app."""

import re
import sys

from xcompat import fixes
from xcompat.detection import gpus
from xcompat.diagnosis.context import Context
from xcompat.diagnosis.knowledge import Signature

_SLOT = re.compile(r"\{(\w+)(?: (\w+)=([^}]+))?\}")
_UNKNOWN_BUILD = "BUILD"
_SYSTEM_WORDS = {
    "windows": {
        "library_path": "PATH",
        "clear_library_path": "run `set PATH=%PATH:NVIDIA GPU Computing Toolkit=hidden%`",
        "cache": r"C:\miopen-cache",
    },
    "linux": {
        "library_path": "LD_LIBRARY_PATH",
        "clear_library_path": "run `unset LD_LIBRARY_PATH`",
        "cache": "/tmp/miopen-cache",
    },
}


def fix_for(signature: Signature, context: Context, protected: bool = False) -> str:
    """`protected` says that the app failed under `xcompat run`, which is then no remedy."""
    is_windows = context.os == "windows" if context.os else sys.platform == "win32"
    os = "windows" if is_windows else "linux"
    words = _words(context, os)

    def fill(slot: re.Match[str]) -> str:
        if slot[1] == "set":
            return fixes.set_commands({slot[2]: words.get(slot[3], slot[3])}, os)
        return _SLOT.sub(fill, words[slot[1]])

    steps = [step for step in signature.fix if not (protected and "{run}" in step)]
    parts = [_SLOT.sub(fill, step) for step in steps]
    if signature.shared_fix:
        version = _override_version(context.architecture)
        parts.insert(0, fixes.fix(signature.id, os, architecture=context.architecture, version=version))
    if any("{torch_index}" in step for step in steps) and _gpu_build(context) == _UNKNOWN_BUILD:
        parts.append(f"For {_UNKNOWN_BUILD} put your build's name, such as cu124 or rocm6.2.")
    return " ".join(filter(None, parts)) or "No other is known."


def _words(context: Context, os: str) -> dict[str, str]:
    app = context.app
    portable = context.portable and os == "windows"
    python = r"python_embeded\python.exe" if portable else "python"
    command = rf"{python} -s ComfyUI\main.py" if portable else app.command[os]
    return _SYSTEM_WORDS[os] | {
        "pip": f"{python} -m pip",
        "run": f"`xcompat run -- {command}`",
        "torch_index": f"https://download.pytorch.org/whl/{_gpu_build(context)}",
        "arguments": app.arguments.get(os, ""),
        "attention": app.attention,
        "no_xformers": app.no_xformers,
        "low_memory": app.low_memory,
        "full_precision": app.full_precision,
    }


def _gpu_build(context: Context) -> str:
    if context.build and context.build != "cpu":
        return context.build
    return "cu118" if context.vendor == "zluda" else _UNKNOWN_BUILD


def _override_version(architecture: str | None) -> str | None:
    relative = gpus.amd(architecture).override
    return gpus.gfx_override(architecture, [relative]) if relative else None
