"""Gather the raw facts: files and sysfs here, the vendors' libraries in children that run side by side."""

import contextlib
import os
import sys
from dataclasses import replace

from xcompat.detection import disk, places, system
from xcompat.detection.loaded import app_loaded_libraries
from xcompat.detection.model import Driver, Facts, Gpu, Library, TorchBuild
from xcompat.detection.vendor import Answers, Request
from xcompat.errors import XcompatError
from xcompat.process.child import Child
from xcompat.process.exits import describe_exit
from xcompat.process.protocol import Exited

_VARIABLES = (
    "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION",
    "DISABLE_ADDMM_CUDA_LT", "TORCH_BLAS_PREFER_HIPBLASLT", "ROCBLAS_USE_HIPBLASLT", "ZLUDA_CC",
)  # fmt: skip
_PATIENCE = 20.0
"""Seconds for one call. A server with many cards takes several to start its driver."""


def _driver(answers: Answers, name: str) -> Driver | None:
    path = next((library.path for library in answers.loaded if library.name == name), None)
    return answers.driver and replace(answers.driver, path=path)


def _ask(requests: list[Request], patience: float) -> list[Answers]:
    """Each request that has work gets a child, and all of them start before any is listened to."""
    with contextlib.ExitStack() as running:
        children = {}
        for index, request in enumerate(requests):
            if request.drivers or request.libraries:
                children[index] = running.enter_context(Child("xcompat.detection.vendor"))
                children[index].send(request)
        return [
            _listen(children[index], patience) if index in children else Answers()
            for index in range(len(requests))
        ]


def _listen(child: Child, patience: float) -> Answers:
    answers = Answers()
    while isinstance(message := child.receive(patience if answers.call else _PATIENCE * 3), Answers):
        if (answers := message).done:
            return answers
    ending = describe_exit(message.code) if isinstance(message, Exited) else "hung"
    said = child.output.text().splitlines()
    if answers.call is None:
        raise XcompatError(
            f"Detection could not start: {sys.executable} {ending} ({' '.join(said[-1:])}). "
            "Install xcompat again in this Python."
        )
    failure = " ".join([f"{ending} in {answers.call}{':' * bool(said)}", *said[:2]])
    return replace(answers, driver=replace(answers.driver or Driver(), failure=failure))


def _requests(build: TorchBuild | None, files: tuple[Library, ...], zluda: tuple[str, ...]) -> list[Request]:
    """For CUDA, for HIP, and for the libraries that torch would load."""

    def paths(name: str, *where: str) -> list[str]:
        return [file.path for file in files if file.name == name and file.path and file.source in where]

    near = (places.APP, places.TORCH, places.PIP, places.PREFIX, places.SEARCH_PATH, places.SYSTEM)
    cuda = [
        *paths("cuda-driver", places.APP, places.TORCH),
        "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1",
    ]
    hip = paths("hip", *near, places.SDK)
    if build and build.hip and paths("hip", *places.OWN):
        hip = paths("hip", *places.OWN)  # Another HIP may see a card that torch's cannot.
    libraries = []
    if build and build.cuda:
        libraries += [
            (file.name, file.path) for file in files if file.path in zluda and file.source == places.TORCH
        ]
        libraries += [("nvrtc-builtins", path) for path in paths("nvrtc-builtins", *places.OWN)[:1]]
        if sys.platform == "win32":  # As torch does, so that cuDNN does not look for its core in PATH.
            cores = ("cudnn-graph", "cudnn-ops_infer")
            libraries += [(name, path) for name in cores for path in paths(name, places.TORCH)]
        libraries += [("cudnn", path) for path in paths("cudnn", *near)[:1]]
    elif build and build.hip:
        libraries += [("miopen", path) for path in paths("miopen", *near, places.SDK)[:1]]
    return [Request("cuda", tuple(cuda)), Request("hip", tuple(hip)), Request(libraries=tuple(libraries))]


def _kfd_gpu(folder: str, node: dict[str, int], root: str) -> Gpu:
    target, location = node.get("gfx_target_version", 0), node.get("location_id", 0)
    return Gpu(
        architecture=f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}" if target else None,
        memory_bytes=system.kfd_memory(root + folder),
        pci=f"{node.get('domain', 0):04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.{location & 7}",
        source=f"/{folder}",
    )


def collect_facts(root: str = "/", patience: float = _PATIENCE) -> Facts:
    torch, preload = places.package_folder("torch"), app_loaded_libraries()
    build = disk.torch_build(torch) if torch else None
    files = disk.library_files(torch, preload)
    zluda = disk.zluda_files(files)
    folders = tuple(sorted({os.path.dirname(str(file.path)) for file in files if file.source in places.OWN}))
    requests = [
        replace(each, preload=tuple(preload), folders=folders) for each in _requests(build, files, zluda)
    ]
    cuda, hip, torchs = _ask(requests, patience)
    loaded = tuple({each.path: each for answers in (cuda, hip, torchs) for each in answers.loaded}.values())
    nodes = system.kfd_gpus(root)
    name, architecture = system.processor()
    nvidia_driver, amd_driver = system.driver_versions(root)
    unloadable = cuda.unloadable | hip.unloadable | torchs.unloadable
    return Facts(
        os=system.system_name(root),
        python=sys.version.split()[0],
        cpu=Gpu(name, architecture, source="registry" if sys.platform == "win32" else "/proc/cpuinfo"),
        torch=build,
        torch_error=disk.torch_damage(torch) if torch else "it is not installed in this Python",
        variables={name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)},
        cuda=_driver(cuda, "cuda-driver"),
        hip=_driver(hip, "hip"),
        nvidia_driver=nvidia_driver,
        amd_driver=amd_driver,
        listed_gpus=tuple(_kfd_gpu(folder, node, root) for folder, node in nodes.items()),
        denied=system.denied_devices(nodes, root),
        files=files,
        links=disk.links(files),
        loaded=loaded,
        unloadable={path: error for path, error in unloadable.items() if os.path.isabs(path)},
        zluda_files=(*zluda, *disk.zluda_files(each for each in loaded if each.path not in zluda)),
        kernel_files=disk.kernel_files(files),
        missing_packages=disk.missing_packages(torch) if torch and build and build.hip else {},
    )
