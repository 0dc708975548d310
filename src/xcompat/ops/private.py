"""Every use of torch's private API, with the differences between torch 2.1 and today."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Kernel = Callable[..., Any]
_C: Any = torch._C
_TORCH: Any = torch
_IMPLICIT, _EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
_ATTENTION_BACKENDS = {0: "math", 1: "flash", 2: "efficient", 3: "cudnn"}
_NAMED_DEFAULTS = {("dtype", 4): torch.int64, ("memory_format", 0): torch.contiguous_format}
"""A schema gives these as their numbers in C++."""
FAILURES = (RuntimeError, TypeError, AttributeError, ValueError, IndexError)
"""What a private function may raise. Not all: checkpointing ends a pass with an exception of its own."""
_NOTHING = contextlib.nullcontext()
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

IS_ROCM = torch.version.hip is not None and torch.version.cuda is None
"""As torch had it at the start, since apps fill in either version to pass for the other."""
CAN_WRAP_KERNELS = hasattr(torch.library, "get_kernel")
may_autocast: Callable[[], bool] = getattr(_C, "_is_any_autocast_enabled", lambda: True)
dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
is_tracing: Callable[[], bool] = _C._is_tracing
is_exporting: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_exporting", bool)
no_autocast: Callable[[], contextlib.AbstractContextManager[Any]] = _C._DisableAutocast


class Parameter(NamedTuple):
    name: str
    default: Any
    keyword_only: bool
    is_written: bool


@functools.cache
def overload(function: str) -> Any:
    namespace, _, rest = function.partition("::")
    name, _, variant = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), variant or "default")


def exists(function: str) -> bool:
    try:
        overload(function)
    except (AttributeError, RuntimeError):
        return False
    return True


def _default(argument: Any) -> Any:
    value = argument.default_value
    return _NAMED_DEFAULTS.get((argument.name, value), value) if isinstance(value, int) else value


def parameters(function: str) -> list[Parameter]:
    return [
        Parameter(a.name, _default(a), a.kwarg_only, bool(a.alias_info and a.alias_info.is_write))
        for a in overload(function)._schema.arguments
    ]


def tensor_places(function: str) -> list[int]:
    return [at for at, each in enumerate(overload(function)._schema.arguments) if str(each.type) == "Tensor"]


@functools.cache
def suits_fast_paths() -> bool:
    """Attention has had the arguments that its fast path spells out since torch 2.5."""
    return parameters("aten::scaled_dot_product_attention")[-1].name == "enable_gqa"


def _has_kernel(function: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(function, key))


@functools.cache
def is_composite(function: str) -> bool:
    """Whether autograd sees the parts of this op, and so also those of a replacement."""
    return _has_kernel(function, _IMPLICIT)


def is_autocast(function: str, device_type: str) -> bool:
    return _has_kernel(function, f"Autocast{device_type.upper()}")


def _kernel_at(function: str, key: str) -> Kernel:
    return functools.partial(overload(function)._op_dk, getattr(_C.DispatchKey, key))


def current_kernel(function: str, device_type: str) -> Kernel | None:
    """The kernel that runs now, still callable once it is overridden. None if this torch cannot give it."""
    key = device_type.upper()
    if not _has_kernel(function, key):
        alias = next((alias for alias in (_IMPLICIT, _EXPLICIT) if _has_kernel(function, alias)), None)
        return _kernel_at(function, alias) if alias else None
    if not CAN_WRAP_KERNELS:
        return None
    kernel: Any = torch.library.get_kernel(overload(function), key)
    return functools.partial(kernel.call_boxed, _C.DispatchKeySet(getattr(_C.DispatchKey, key)))


_retired: collections.deque[object] = collections.deque(maxlen=256)
"""Kernels that were taken out, kept alive for the calls that are still inside them."""


def decomposition(function: str) -> Kernel | None:
    """torch's own formula for the op in simpler ones."""
    import torch._decomp

    formula: Kernel | None = torch._decomp.decomposition_table.get(overload(function))
    return formula


def ways_past_convolution() -> list[tuple[Any, str]]:
    """The attributes by which Python can reach a convolution's kernels without passing aten::convolution."""
    functions = ("_convolution", "cudnn_convolution", "cudnn_convolution_transpose")
    scripts = [(_C.ScriptMethod, "__call__"), (_C.ScriptFunction, "__call__")]
    # torch.jit.trace traces twice, and wants no change between the two.
    tracers = [(_C, "_create_function_from_trace"), (_C.ScriptModule, "_create_method_from_trace")]
    ways = (*scripts, *tracers, *((torch, each) for each in functions))
    return [(owner, name) for owner, name in ways if name in vars(owner)]


def override(function: str, device_type: str, kernel: Kernel) -> Callable[[], None]:
    """Register `kernel`, and return the function that takes it out again."""
    namespace, _, name = function.partition("::")
    op, key = overload(function), device_type.upper()
    library = _C._dispatch_library("IMPL", namespace, "", __file__, 0)
    # Autograd follows a composite op's parts, unless the device has a kernel for the whole, as for SiLU's gradient.
    autograd = f"Autograd{key}"
    follows_parts = is_composite(function) and (
        not _has_kernel(function, key) or _has_kernel(function, autograd)
    )
    keys = (key, autograd) if follows_parts else (key,)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every override.
        for each in keys:
            library.impl(name, getattr(_C.DispatchKey, each), kernel)
    op._dispatch_cache.clear()
    held = [library]

    def remove() -> None:
        if CAN_WRAP_KERNELS:
            _retired.extend(torch.library.get_kernel(op, each) for each in keys)
        getattr(held.pop(), "reset", lambda: None)()  # Before torch 2.2, dropping it is the only way.
        op._dispatch_cache.clear()

    return remove


def tag_compiled_code(tag: str) -> Callable[[], None]:
    """Keep torch.compile from reusing code that it cached under other routes."""
    try:
        import torch.compiler.config as config
    except ImportError:
        return lambda: None
    before = getattr(config, "cache_key_tag", None)
    if before is None:
        return lambda: None
    config.cache_key_tag = before + tag
    return lambda: setattr(config, "cache_key_tag", config.cache_key_tag.replace(tag, ""))


def alias_in_torchscript(function: object, name: str) -> Callable[[], object]:
    """Let torch.jit.script take `function` for the op aten::`name`."""
    table = _TORCH.jit._builtins._get_builtin_table()
    table[id(function)] = f"aten::{name}"
    return lambda: table.pop(id(function), None)


def hidden_from_compiler(kernel: Kernel) -> Kernel:
    """After a graph break torch.compile would take the kernel, and all that it calls, for the app's code."""
    with contextlib.suppress(AttributeError, TypeError):
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def constant_to_compiler(function: Kernel) -> Kernel:
    """As torch.compiler.assume_constant_result, which would import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return hidden_from_compiler(function)


def metadata_check(*tensors: Tensor) -> Callable[..., bool]:
    """Whether other tensors have the type, dispatch keys, dtype, device, sizes and strides of these."""
    guards = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    check: Callable[..., bool] = guards.check
    return check


def decomposing_in_export(function: str) -> Callable[[], object]:
    """torch.export takes a composite op with a kernel of ours for a whole one. Returns the undoing."""
    if not (is_composite(function) and hasattr(torch.library, "register_torch_dispatch")):
        return lambda: None

    def rule(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if is_exporting():
            with mode:
                if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return parts
        return mode.__torch_dispatch__(op, types, args, kwargs)

    rules = _TORCH._library.simple_registry.singleton.find(function).torch_dispatch_rules
    functional = _TORCH._subclasses.functional_tensor.FunctionalTensorMode
    if rules.find(functional):  # torch takes one rule for an op, and another package has given it.
        return lambda: None
    undo: Callable[[], object] = rules.register(functional, rule).destroy
    return undo


def has_tag(function: str, tag: str) -> bool:
    return getattr(torch.Tag, tag, None) in overload(function).tags


def returns_written(function: str) -> bool:
    returns = overload(function)._schema.returns
    return len(returns) == 1 and bool(returns[0].alias_info and returns[0].alias_info.is_write)


def result_models(run: Kernel, args: Any) -> list[Any] | None:
    """The shape, strides and dtype that torch gives each result. None where they depend on the values."""
    from torch._subclasses import fake_tensor
    from torch.utils._pytree import tree_flatten, tree_map_only

    unknowable = (
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.DataDependentOutputException,
        fake_tensor.UnsupportedOperatorException,
        NotImplementedError,
    )
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)  # The fallback is the faulty kernel.
    with contextlib.suppress(*unknowable), mode:
        fakes = tree_map_only(
            Tensor, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device), args
        )
        return [
            (t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else None
            for t in tree_flatten(run(fakes))[0]
        ]
    return None


def suggested_format(tensor: Tensor) -> torch.memory_format:
    memory_format: torch.memory_format = _TORCH._prims_common.suggest_memory_format(tensor)
    return memory_format


def is_transformed() -> bool:
    """Whether TorchScript is tracing, or torch.func is at work."""
    return bool(is_tracing() or _C._are_functorch_transforms_active())


def has_tangents() -> bool:
    """Whether forward-mode autograd is at work, whose tensors look like any other."""
    return bool(_TORCH.autograd.forward_ad._current_level >= 0)


def has_memory(tensor: Tensor) -> bool:
    """False for the stand-ins that torch.compile traces with, and for other wrappers."""
    return (
        type(tensor) in PLAIN_TYPES and _C._has_storage(tensor) and not _TORCH._is_functional_tensor(tensor)
    )


def is_traced(tensor: Tensor) -> bool:
    return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor") or _TORCH._is_functional_tensor(tensor)


def conv_backend(*arguments: Any) -> Any:
    """Takes the arguments of aten::convolution, and raises torch's own error for bad shapes."""
    return _C._select_conv_backend(*arguments)


def conv_memory_format(input: Tensor, weight: Tensor, backend: Any) -> torch.memory_format:
    memory_format: torch.memory_format = _C._conv_determine_backend_memory_format(input, weight, backend)
    return memory_format


def cudnn_takes(tensor: Tensor) -> bool:
    return bool(_TORCH.cudnn_is_acceptable(tensor))


def wrap_rnn_packing(around: Callable[[Kernel], Kernel]) -> Callable[[], object]:
    """Wrap what RNN modules call to pack their weights for cuDNN. Returns the undoing."""
    original = _TORCH._cudnn_rnn_flatten_weight
    _TORCH._cudnn_rnn_flatten_weight = around(original)
    return lambda: setattr(_TORCH, "_cudnn_rnn_flatten_weight", original)


def onednn_supports(dtype: torch.dtype) -> bool:
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(dtype)
    check = f"mkldnn::_is_mkldnn_{name}_supported"
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (exists(check) and bool(overload(check)()))


def batch_norm_backend(input: Tensor, *parameters_and_statistics: Any) -> str | None:
    """'Native', 'Cudnn' or 'Miopen'; None where this torch will not say."""
    if not hasattr(_C, "_select_batch_norm_backend"):
        return None
    try:
        return str(_C._select_batch_norm_backend(input, *parameters_and_statistics).name)
    except TypeError:  # The binding takes no None.
        return None


def attention_chooser(device_type: str) -> Callable[..., str]:
    """Takes the arguments of attention and names the backend that torch would use, also while tracing."""
    choose = _kernel_at("aten::_fused_sdp_choice", device_type.upper())
    return lambda *arguments, **options: _ATTENTION_BACKENDS.get(choose(*arguments, **options), "other")


def gpu_offers_attention(backend: str, *arguments: Any) -> bool | None:
    """Takes query, key, value, mask, dropout, causal and GQA. None where this torch will not say."""
    check = getattr(_C, f"_can_use_{backend.replace('efficient', 'mem_efficient')}_attention", None)
    if check is None:
        return None
    try:
        described = _C._SDPAParams(*arguments)
    except TypeError:  # GQA came in torch 2.5.
        described = _C._SDPAParams(*arguments[:-1])
    return bool(check(described, False))


def attention_kernel(name: str) -> Kernel:
    """`name` is 'cudnn_attention', 'attention_math', ..."""
    kernel: Kernel = getattr(torch, f"_scaled_dot_product_{name}", None) or overload(
        f"aten::_scaled_dot_product_{name}"
    )
    return kernel


_BLAS_LT = "blas.lt"
_blas_preference_before: list[Any] = []
_FLAGS = {
    "cudnn.enabled": ("_get_cudnn_enabled", "_set_cudnn_enabled"),
    "cudnn.benchmark": ("_get_cudnn_benchmark", "_set_cudnn_benchmark"),
    "onednn.enabled": ("_get_mkldnn_enabled", "_set_mkldnn_enabled"),
    "sdpa.cudnn": ("_get_cudnn_sdp_enabled", "_set_sdp_use_cudnn"),
    "sdpa.flash": ("_get_flash_sdp_enabled", "_set_sdp_use_flash"),
    "sdpa.efficient": ("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    "sdpa.math": ("_get_math_sdp_enabled", "_set_sdp_use_math"),
}


def library_switch(device_type: str) -> Callable[[], object]:
    if device_type == "cpu":  # With one thread, torch leaves oneDNN out for more calls.
        return lambda: (_C._get_mkldnn_enabled(), torch.get_num_threads() > 1)
    read: Callable[[], object] = cudnn_is_on
    return read


def autocast_reader(device_type: str) -> Callable[[], torch.dtype | None]:
    """Gives the type that autocast casts to, or None while it is off."""
    if hasattr(torch, "get_autocast_dtype"):
        is_on, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
        return lambda: dtype(device_type) if is_on(device_type) else None
    if device_type == "cpu":
        return lambda: torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return lambda: torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def attention_switches() -> Callable[[], object]:
    names = [getter for flag, (getter, _) in _FLAGS.items() if flag.startswith("sdpa.")]
    cudnn, flash, efficient, math = (getattr(_C, name, bool) for name in names)
    order = getattr(_C, "_get_sdp_priority_order", list)
    return lambda: (cudnn(), flash(), efficient(), math(), is_deterministic(), tuple(order()))


# Each is a plain builtin, since the fast paths read them for every call.
cudnn_is_on, cudnn_searches = _C._get_cudnn_enabled, _C._get_cudnn_benchmark
cudnn_is_deterministic, is_deterministic = _C._get_cudnn_deterministic, _C._get_deterministic_algorithms
convolve: Kernel = _TORCH._convolution


def convolves_in_tf32() -> bool:
    if hasattr(_C, "_get_fp32_precision_getter"):  # The older reader then raises if RNNs are set otherwise.
        return bool(_C._get_fp32_precision_getter("cuda", "conv") == "tf32")
    return bool(_C._get_cudnn_allow_tf32())


def convolution_flags() -> tuple[bool, bool, bool, bool]:
    """The last four arguments of `convolve`, as aten::convolution sets them."""
    return (
        cudnn_searches(),
        cudnn_is_deterministic() or is_deterministic(),
        cudnn_is_on(),
        convolves_in_tf32(),
    )


def _allow_blas_lt(allowed: bool) -> None:
    """torch 2.7 to 2.11 ignore the variable that turns hipBLASLt off."""
    if allowed and _blas_preference_before:
        _C._set_blas_preferred_backend(_blas_preference_before.pop())
    elif not allowed and not _blas_preference_before and hasattr(_C, "_BlasBackend"):
        _blas_preference_before.append(_C._get_blas_preferred_backend())
        _C._set_blas_preferred_backend(_C._BlasBackend.Cublas)


def get_flag(name: str) -> bool:
    """Goes past torch.backends, whose setters some apps replace. A flag that cannot be read is off."""
    if name == _BLAS_LT:  # On ROCm, asking torch would list the devices each time.
        return not _blas_preference_before
    try:
        return bool(getattr(_C, _FLAGS[name][0])())
    except (AttributeError, RuntimeError):
        return False


def set_flag(name: str, value: bool) -> None:
    if name == _BLAS_LT:
        _allow_blas_lt(value)
    elif hasattr(_C, _FLAGS[name][1]):
        getattr(_C, _FLAGS[name][1])(value)


def name_of(op: Any) -> str | None:
    """None for an op that takes functions, such as torch.cond."""
    schema = getattr(op, "_schema", None)
    return None if schema is None else f"{schema.name}.{schema.overload_name}".rstrip(".")


def writes(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def computes_nothing(function: str) -> bool:
    """Views, questions about a tensor, and bookkeeping."""
    op = overload(function)
    gives_tensors = any("Tensor" in str(each.type) for each in op._schema.returns) or op._schema.is_mutable
    is_view = (op.is_view and not is_composite(function)) or has_tag(function, "inplace_view")
    return (
        is_view
        or not gives_tensors
        or any(part in function for part in ("unsafe_", "record_stream", "pin_", "resize", "::set_"))
    )


def has_only_parts(function: str, device_type: str) -> bool:
    """Whether the op is nothing but calls of others."""
    return is_composite(function) and not any(
        _has_kernel(function, key) for key in (device_type.upper(), _EXPLICIT)
    )


def in_parts(op: Any, args: Any, kwargs: Any) -> Any:
    return op._op_dk(getattr(_C.DispatchKey, _IMPLICIT), *args, **kwargs)


def is_plain(tensor: Tensor) -> bool:
    return (
        has_memory(tensor)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor._is_zerotensor())
    )


def is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or isinstance(tensor._base, torch.nn.Parameter)


def untracked_view(fresh: Tensor, shape: torch.Size) -> Tensor:
    """For a route's result. torch would refuse to add a parameter in place to a view made under `no_grad`."""
    viewed: Tensor = _TORCH.ops.aten._unsafe_view.default(fresh, shape)
    return viewed


def shares_memory(one: Tensor, other: Tensor) -> bool:
    return bool(_C._is_alias_of(one, other))


def running_node() -> int:
    """The number of the node that this thread's backward pass is at, or -1."""
    node = _C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def latest_node() -> int:
    return int(_C._autograd._get_sequence_nr()) - 1


def is_compiling() -> bool:
    return bool(getattr(_TORCH.compiler, "is_compiling", bool)())


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Off the stack: with any mode on it, a wrapped Python kernel would call its wrapper again."""
    return _TORCH.utils._python_dispatch._disable_current_modes() if dispatch_modes() else _NOTHING


def _dispatches_itself(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def _with_constants_restored(function: str, args: Any) -> Any:
    """TorchScript's constant tensors reach a mode as numbers, which few ops take back."""
    if _C._should_allow_numbers_as_tensors(function.partition("::")[2].partition(".")[0]):
        return args
    places = [at for at in tensor_places(function) if at < len(args) and isinstance(args[at], (int, float))]
    return tuple(
        _TORCH.tensor(each, dtype=type(each)) if at in places else each for at, each in enumerate(args)
    )


def dispatch_mode(handle: Callable[[Any, Any, Any, Any], Any]) -> Any:
    """`handle` takes the mode, an op and its arguments. A subclass of Tensor gets to unwrap itself first."""
    from torch.utils._python_dispatch import TorchDispatchMode

    # torch bars all that lies above a mode. The parts of an op still need these three.
    names = ("Conjugate", "Negative", "Tracer")
    needed = functools.reduce(
        operator.or_, (_C.DispatchKeySet(_C._dispatch_key_parse(each)) for each in names)
    )

    with_keys = getattr(_C, "_ForceDispatchKeyGuard", lambda *_: _NOTHING)  # It came in torch 2.2.

    class Mode(TorchDispatchMode):
        supports_higher_order_operators = True

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # It would import the compiler.

        @hidden_from_compiler
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if any(map(_dispatches_itself, types)) and name_of(op) and not dispatch_modes():
                return NotImplemented
            if args and isinstance(args[0], (int, float)) and (function := name_of(op)):
                args = _with_constants_restored(function, args)
            included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
            with _C.DisableTorchFunction(), with_keys(included, excluded - needed):
                return handle(self, op, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]
