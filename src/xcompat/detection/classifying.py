"""From raw facts to devices, libraries and the runtime. Pure."""

from dataclasses import replace

from xcompat.detection import gpus, places
from xcompat.detection.findings import find_faults
from xcompat.detection.model import Device, Environment, Facts, Gpu, Library, Runtime, TorchBuild, TorchView
from xcompat.detection.readings import (
    ZLUDA_SUFFIX,
    driver_is_too_old,
    is_zluda_driver,
    torch_error,
    zluda_fork,
)

_CUDA_LIBRARIES = ("cudnn", "cublas", "cublaslt", "nvrtc")
_HIP_LIBRARIES = ("miopen", "rocblas", "hipblaslt")


def _device(gpu: Gpu, runtime: Runtime) -> Device:
    known = gpus.amd(gpu.architecture)
    name = gpu.name or (
        "NVIDIA GPU" if runtime == "cuda" else f"AMD GPU ({known.products or 'unknown model'})"
    )
    # HIP on Linux calls some integrated GPUs discrete.
    integrated = known.integrated or gpu.integrated
    return Device(name, runtime, None, gpu.architecture, gpu.memory_bytes, integrated, gpu.source)


def _amd_devices(facts: Facts) -> list[Device]:
    """HIP's devices in its order, then those that only the kernel lists."""
    seen = facts.hip.gpus if facts.hip else ()
    unseen = list(facts.listed_gpus)
    for gpu in seen:
        same = [each for each in unseen if each.pci and each.pci[:-2] == (gpu.pci or "")[:-2]]
        same = same or [each for each in unseen if each.architecture == gpu.architecture]
        if same:
            unseen.remove(same[0])
    return [_device(gpu, "rocm") for gpu in (*seen, *unseen)]


def _through_zluda(device: Device, amd: list[Device]) -> Device:
    """ZLUDA hides the gfx target, so take it from the same card in `amd`, which loses that entry."""
    name = device.name.removesuffix(ZLUDA_SUFFIX).strip()
    card = next((each for each in amd if each.name == name), amd[0] if len(amd) == 1 else None)
    if card is None:
        return replace(device, runtime="zluda")
    amd.remove(card)
    source = f"{device.source}, {card.source}"
    return replace(
        device, runtime="zluda", architecture=card.architecture, integrated=card.integrated, source=source
    )


def _as_torch_sees(seen: list[Device], listed: list[Device]) -> list[Device]:
    """torch's devices, with gaps filled from the same cards in `listed`, then the rest of `listed`."""
    rest, merged = list(listed), []
    for device in seen:
        same = [each for each in rest if each.name == device.name]
        same = same or [each for each in rest if each.architecture == device.architecture]
        if same:
            rest.remove(card := same[0])
            device = replace(
                device,
                architecture=device.architecture or card.architecture,
                memory_bytes=device.memory_bytes or card.memory_bytes,
                integrated=card.integrated or device.integrated,
            )
        merged.append(device)
    return merged + rest


def _numbered(devices: list[Device], usable: int) -> list[Device]:
    return [
        replace(each, id=f"cuda:{index}") if index < usable else each for index, each in enumerate(devices)
    ]


def _gpus(facts: Facts, view: TorchView | None, build: TorchBuild | None) -> list[Device]:
    cuda = [_device(gpu, "cuda") for gpu in (facts.cuda.gpus if facts.cuda else ())]
    amd = _amd_devices(facts)
    if view is not None:
        seen = [each for each in view.devices if each.id and each.id != "cpu"]
        if build and build.hip and not any(each.name.endswith(ZLUDA_SUFFIX) for each in seen):
            seen = [
                replace(each, runtime="rocm", architecture=gpus.amd(each.architecture).id or None)
                for each in seen
            ]
            seen = [
                replace(each, integrated=gpus.amd(each.architecture).integrated or each.integrated)
                for each in seen
            ]
            amd = _as_torch_sees(seen, amd)
        else:
            cuda = _as_torch_sees([replace(each, runtime="cuda") for each in seen], cuda)
    elif build and not torch_error(facts):
        if build.hip and facts.hip:
            amd = _numbered(amd, len(facts.hip.gpus))
        elif build.cuda and not driver_is_too_old(facts, build):
            cuda = _numbered(cuda, len(cuda))
    zluda = is_zluda_driver(facts) and view is None
    cuda = [_through_zluda(each, amd) if zluda or each.name.endswith(ZLUDA_SUFFIX) else each for each in cuda]
    return sorted([*cuda, *amd], key=lambda device: device.id is None)


def _build(facts: Facts, view: TorchView | None) -> TorchBuild | None:
    build = view.build if view else facts.torch
    if build is None:
        return None
    on_disk = facts.torch or build
    return replace(
        build,
        hip=None if build.cuda else build.hip,  # SD.Next fills torch.version.hip on a CUDA build.
        path=build.path or on_disk.path,
        architectures=build.architectures or on_disk.architectures,
    )


def _cuda_version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def _hip_version(number: int) -> str:
    return f"{number // 10**7}.{number // 10**5 % 100}.{number % 10**5}"


def _libraries(facts: Facts, view: TorchView | None, build: TorchBuild | None, zluda: bool) -> list[Library]:
    """One entry for each name. What torch had loaded beats what our child loaded, which beats the disk."""
    found = []
    if facts.cuda and facts.cuda.version and (facts.cuda.gpus or (build and build.cuda)):
        found.append(
            Library("cuda-driver", _cuda_version(facts.cuda.version), facts.cuda.path, "cuDriverGetVersion")
        )
    if facts.cuda and is_zluda_driver(facts):
        found.append(Library("zluda", zluda_fork(facts), facts.cuda.path, "the driver's name and exports"))
    uses_hip = zluda or bool(build and build.hip)
    if facts.hip and facts.hip.version and (uses_hip or facts.hip.gpus or facts.listed_gpus):
        found.append(Library("hip", _hip_version(facts.hip.version), facts.hip.path, "hipRuntimeGetVersion"))
    wanted: tuple[str, ...] = _CUDA_LIBRARIES if build and build.cuda else ()
    wanted += _HIP_LIBRARIES if uses_hip else ()
    on_disk = [each for each in facts.files if each.source != places.SDK or each.name in _HIP_LIBRARIES]
    found += [each for each in (*facts.loaded, *on_disk) if each.name in wanted]
    by_name: dict[str, Library] = {}
    for library in (*(view.libraries if view else ()), *found):
        first = by_name.setdefault(library.name, library)
        if first.path is None or first.path in (library.path, facts.links.get(library.path or "")):
            by_name[library.name] = replace(
                first, version=first.version or library.version, path=first.path or library.path
            )
    return list(by_name.values())


def _driver(facts: Facts, runtime: Runtime) -> str | None:
    cuda = f"CUDA {_cuda_version(facts.cuda.version)}" if facts.cuda and facts.cuda.version else None
    hip = f"HIP {_hip_version(facts.hip.version)}" if facts.hip and facts.hip.version else None
    if runtime in ("rocm", "zluda"):
        return facts.amd_driver or hip
    in_name = (facts.cuda.path or "").partition(".so.")[2] if facts.cuda else ""
    nvidia = facts.nvidia_driver or (in_name if len(in_name.partition(".")[0]) > 2 else None) or cuda
    return nvidia or facts.amd_driver


def classify_facts(facts: Facts, view: TorchView | None) -> Environment:
    build = _build(facts, view)
    cards = _gpus(facts, view, build)
    cpu = replace(_device(facts.cpu, "cpu"), id="cpu")
    runtime = next(device.runtime for device in (*cards, cpu) if device.id)
    environment = Environment(
        runtime=runtime,
        os=facts.os,
        python=facts.python,
        torch=build,
        driver=_driver(facts, runtime),
        devices=(*cards, cpu),
        libraries=tuple(_libraries(facts, view, build, runtime == "zluda")),
        facts=facts,
        view=view,
    )
    return replace(environment, findings=find_faults(environment, facts))
