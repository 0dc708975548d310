"""AMD's real HIP, rocBLAS and MIOpen on a card that executes nothing. See native/cardless/."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import rigs

SOURCES = Path(__file__).parents[2] / "native" / "cardless"
_GPU = {
    "simd_count": 96, "simd_per_cu": 2, "array_count": 6, "simd_arrays_per_engine": 2, "cu_per_simd_array": 8,
    "max_waves_per_simd": 16, "wave_front_size": 32, "lds_size_in_kb": 64, "max_slots_scratch_cu": 32,
    "simd_id_base": 0x80001000, "mem_banks_count": 1, "caches_count": 2, "io_links_count": 1,
    "vendor_id": 0x1002, "device_id": 0x744C, "location_id": 0x300, "drm_render_minor": 128, "unique_id": 1,
    "num_sdma_engines": 2, "num_sdma_queues_per_engine": 6, "num_cp_queues": 8, "num_xcc": 1,
    "max_engine_clk_fcompute": 2400, "fw_version": 2140, "sdma_fw_version": 20, "capability": 0x0807A280,
}  # fmt: skip


def write_topology(folder, architecture):
    """The files in which the kernel would describe a processor and one card."""
    target = int(architecture[3:-2]) * 10000 + int(architecture[-2], 16) * 100 + int(architecture[-1], 16)
    link = {"type": 2, "weight": 20, "flags": 1}
    cache = {"processor_id_low": _GPU["simd_id_base"], "cache_line_size": 128, "type": 9}
    cache["sibling_map"] = "1,0"  # The runtime reads nothing after this line.
    files = {
        "generation_id": 1,
        "system_properties": {"platform_oem": 0, "platform_id": 0, "platform_rev": 0},
        "nodes/0/gpu_id": 0,
        "nodes/0/name": "",
        "nodes/0/properties": {"cpu_cores_count": 2, "mem_banks_count": 1, "io_links_count": 1},
        "nodes/0/mem_banks/0/properties": {"heap_type": 0, "size_in_bytes": 16 << 30, "width": 64},
        "nodes/0/io_links/0/properties": link | {"node_from": 0, "node_to": 1},
        "nodes/1/gpu_id": 2,
        "nodes/1/name": "ip discovery",
        "nodes/1/properties": _GPU | {"gfx_target_version": target},
        "nodes/1/mem_banks/0/properties": {"heap_type": 1, "size_in_bytes": 24 << 30, "width": 384},
        "nodes/1/io_links/0/properties": link | {"node_from": 1, "node_to": 0},
        "nodes/1/caches/0/properties": {"level": 1, "size": 32} | cache,
        "nodes/1/caches/1/properties": {"level": 2, "size": 6144} | cache,
    }
    for name, content in files.items():
        lines = (
            [f"{key} {value}" for key, value in content.items()] if isinstance(content, dict) else [content]
        )
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{line}\n" for line in lines))


class Rocm:
    def __init__(self, folder):
        self._folder = folder
        self.include = rigs.folder("rocm") / "root/usr/include"
        self.libraries = rigs.folder("rocm") / "root/usr/lib/x86_64-linux-gnu"
        self.miopen = self.libraries / "libMIOpen.so.1"
        self._model = self._build("idle_gpu")
        self.python = self._python("python", self._model)
        """On the rig's glibc, as are its children."""
        self.python_with_memory = self._python("python-with-memory", self._model, self._build("host_hip"))
        """The same, where MIOpen and rocBLAS can allocate and launch."""

    def _build(self, name):
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-D__HIP_PLATFORM_AMD__", "-idirafter", self.include]
        subprocess.run(["gcc", *flags, "-o", self._folder / f"{name}.so", SOURCES / f"{name}.c"], check=True)
        return self._folder / f"{name}.so"

    def _python(self, name, *preloads):
        """Python takes the script's path for sys.executable, so children start in the same way."""
        script = self._folder / name
        loader = [self.libraries / "ld-linux-x86-64.so.2", "--library-path", self.libraries]
        loader += ["--preload", ":".join(map(str, preloads))]
        command = shlex.join(map(str, [*loader, "--argv0", script, sys.executable]))
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)
        return script

    def card(self, architecture, root):
        """The variables under which HIP finds the card. Its topology goes where `root` would have it."""
        write_topology(topology := root / "sys/class/kfd/kfd/topology", architecture)
        for device in ("kfd", "dri/renderD128"):
            (root / "dev" / device).parent.mkdir(parents=True, exist_ok=True)
            (root / "dev" / device).touch()
        (root / "opt/rocm").mkdir(parents=True)
        (root / "opt/rocm/lib").symlink_to(self.libraries)
        return {
            "HSA_MODEL_TOPOLOGY": str(topology),
            "HSA_MODEL_LIB": str(self._model),
            "HSA_DISABLE_IMAGE": "1",
            "ROCM_PATH": str(root / "opt/rocm"),
            "HOME": str(root / "home"),  # MIOpen keeps its two stores there.
            "AMD_COMGR_CACHE_DIR": str(
                self._folder / "compiled"
            ),  # The compiler's own, which tests can share.
        }


@pytest.fixture(scope="session")
def rocm(tmp_path_factory):
    return Rocm(tmp_path_factory.mktemp("rocm"))
