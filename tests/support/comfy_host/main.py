"""A small host of our own, which starts, loads node packs and runs prompts in the order that ComfyUI does."""

import asyncio
import importlib.util
import sys
import types
from pathlib import Path

PACKS = sorted(Path(__file__).with_name("custom_nodes").iterdir())


def load(file):
    spec = importlib.util.spec_from_file_location(str(file.parent), file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


async def main():
    sys.modules["folder_paths"] = types.ModuleType("folder_paths")
    for pack in PACKS:
        load(pack / "prestartup_script.py")
    assert "torch" not in sys.modules
    import server

    host = server.PromptServer()
    folders = {pack.name: load(pack / "__init__.py").WEB_DIRECTORY for pack in PACKS}
    await host.serve({name: folder for name, folder in folders.items() if folder})


asyncio.run(main())
