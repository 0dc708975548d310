"""The facts about a machine that a maintainer asks for, by name."""

from xcompat.probing.results import Report


def stack_facts(report: Report) -> dict[str, str]:
    environment, torch = report.environment, report.environment.torch
    facts = {
        "System": environment.os,
        "Python": environment.python,
        "torch": torch.version if torch else None,
        "torch's CUDA": torch.cuda if torch else None,
        "torch's HIP": torch.hip if torch else None,
        "Runs on": environment.runtime,
        "Driver": environment.driver,
    }
    for index, device in enumerate(environment.devices):
        memory = f"{device.memory_bytes / 2**30:.0f} GiB" if device.memory_bytes else None
        details = filter(None, [device.name, device.architecture, memory])
        facts[device.id or f"Unused GPU {index}"] = ", ".join(details)
    for library in sorted(environment.libraries, key=lambda each: each.name):
        facts.setdefault(library.name, library.version)
    facts["onnxruntime"] = report.onnxruntime.version if report.onnxruntime else None
    facts |= environment.facts.variables if environment.facts else {}
    return {name: value for name, value in facts.items() if value}
