"""The provider list to give onnxruntime."""

from collections.abc import Iterator
from dataclasses import replace

from xcompat.policy.model import Policy
from xcompat.probing.results import FAULTS, STATUS_WORDS, OnnxRuntime, ProviderResult, Report


def provider_words(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider").replace("Dml", "DirectML")


def attempt_words(attempt: ProviderResult) -> str:
    """'CUDA with cudnn_conv_algo_search=HEURISTIC'."""
    options = ", ".join(f"{name}={value}" for name, value in attempt.options.items())
    return provider_words(attempt.provider) + (f" with {options}" if options else "")


def offered(runtime: OnnxRuntime) -> list[ProviderResult]:
    """A provider that leaves only some nodes to the CPU is still better than the CPU."""
    return [attempt for attempt in runtime.attempts if attempt.status in ("ok", "slow")]


def _advice(runtime: OnnxRuntime) -> Iterator[str]:
    if runtime.failure:
        yield f"onnxruntime cannot be imported ({runtime.failure}). Uninstall all its builds, then install one."
    working = {attempt.provider: attempt for attempt in offered(runtime)}
    firsts = {attempt.provider: attempt for attempt in reversed(runtime.attempts)}
    for provider, first in reversed(firsts.items()):
        problem = first.detail if first.fallback else f"{STATUS_WORDS[first.status]} ({first.detail})"
        start = f"onnxruntime's {provider_words(provider)} provider {problem}."
        if first.status == "inconclusive" and provider not in working:
            yield f"{start} Try it again with `xcompat probe --refresh`."
        elif first.status in FAULTS and provider not in working:
            yield f"{start} It is left out of onnx_providers."
        elif first.status in FAULTS:
            yield f"{start} onnx_providers has {attempt_words(working[provider])}."


def with_providers(policy: Policy, report: Report) -> Policy:
    if report.onnxruntime is None:
        return policy
    providers = tuple(
        (attempt.provider, dict(attempt.options)) if attempt.options else attempt.provider
        for attempt in offered(report.onnxruntime)
    )
    return replace(policy, onnx_providers=providers, advice=(*policy.advice, *_advice(report.onnxruntime)))
