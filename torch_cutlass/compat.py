"""Every private name of PyTorch's that the package uses.

Any release may drop one. So each has a way out: a slower path through public names, or an error
that is raised only when the feature is used. Nothing here imports Dynamo, Inductor or DTensor
before it is needed.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache, partial, reduce, wraps
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

if TYPE_CHECKING:
    from torch._C import DispatchKey as DispatchKey
    from torch._C import DispatchKeySet as DispatchKeySet
    from torch._C import FunctionSchema
    from torch._ops import OpOverload as OpOverload
else:
    from torch import DispatchKey, DispatchKeySet, FunctionSchema

    OpOverload = type(torch.ops.aten.mm.default)

Function = TypeVar("Function", bound=Callable[..., Any])


def _find(name: str) -> Any:
    """What "module:attribute" names, or None."""
    try:
        return resolve_name(name)
    except (ImportError, AttributeError):
        return None


def _refuse(name: str, feature: str, /, *_args: object, **_kwargs: object) -> NoReturn:
    raise RuntimeError(
        f"torch {torch.__version__} has no {name.replace(':', '.')}, which torch_cutlass needs "
        f"for {feature}; install a newer torch_cutlass or an older torch"
    )


def _needed_for(feature: str, name: str) -> Any:
    """The function of this name, or one that raises when it is called."""
    return _find(name) or partial(_refuse, name, feature)


class _Late:
    """Names from modules that are slow to import. Each is found, or raises, when it is read."""

    def __init__(self, feature: str, **names: str) -> None:
        self._feature, self._names = feature, names

    def __getattr__(self, key: str) -> Any:
        if key not in vars(self).get("_names", ()):
            raise AttributeError(key)
        if (found := _find(self._names[key])) is None:
            _refuse(self._names[key], self._feature)
        return found


# The dispatcher


def schema_of(op: OpOverload) -> FunctionSchema:
    schema: FunctionSchema | None = getattr(op, "_schema", None)
    if schema is None:
        from torch.fx.operator_schemas import get_signature_for_torch_op

        both: Any = get_signature_for_torch_op(op, return_schemas=True)
        _, (schema,) = both
    return schema


def name_of(op: OpOverload) -> str:
    """Without the namespace."""
    name: str = op.overloadpacket.__name__
    return name


def redispatcher(op: OpOverload) -> Callable[..., Any]:
    """`op.redispatch`, without its Python frame."""
    try:
        return op._handle.redispatch_boxed
    except AttributeError:
        return op.redispatch


def caller(op: OpOverload) -> Callable[..., Any]:
    """`op`, without its Python frame. Dynamo cannot trace this."""
    call: Callable[..., Any] = getattr(op, "_op", op)
    return call


def _keys_after(key: DispatchKey) -> DispatchKeySet:
    """A key's bit lies above the bits of all keys that the dispatcher tries later."""
    later = DispatchKeySet.from_raw_repr(DispatchKeySet(key).raw_repr() - 1)
    return later.add(DispatchKey.PythonDispatcher)


AFTER_AUTOGRAD: DispatchKeySet = _find("torch._C:_after_autograd_keyset") or _keys_after(
    DispatchKey.AutogradOther
)
AFTER_IN_PLACE: DispatchKeySet = _find("torch._C:_after_ADInplaceOrView_keyset") or _keys_after(
    DispatchKey.ADInplaceOrView
)

_Guard = Callable[..., AbstractContextManager[object]]
exclude_keys: _Guard = _find("torch._C:_ExcludeDispatchKeyGuard") or _needed_for(
    "autocast and vmap", "torch:ExcludeDispatchKeyGuard"
)


def _excluding(*names: str) -> AbstractContextManager[object]:
    keys = DispatchKeySet(DispatchKey.Undefined)
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", *names):
        keys |= DispatchKeySet(getattr(DispatchKey, name))
    return exclude_keys(keys)


dispatch_below_autograd: _Guard = _find("torch._C:_AutoDispatchBelowAutograd") or _excluding
dispatch_below_in_place: _Guard = _find("torch._C:_AutoDispatchBelowADInplaceOrView") or partial(
    _excluding, "ADInplaceOrView"
)
neg_view: Callable[[Tensor], Tensor] = _needed_for("gemm_ on a negated view", "torch:_neg_view")
# Reshapes a temporary that nothing has saved into a tensor that autograd does not take for a view.
unsafe_view: Callable[[Tensor, tuple[int, ...]], Tensor] = _find(
    "torch:ops.aten._unsafe_view.default"
) or (lambda x, shape: x.view(shape).clone())
# A real tensor may pass for a fake one: callers then take a path that serves both.
may_be_fake: Callable[[Tensor], bool] = _find("torch._subclasses.fake_tensor:is_fake") or (
    lambda _: True
)
# Unless the tensor is true, it fails on the device, as an index that is out of bounds does.
assert_on_device: Callable[[Tensor, str], object] = _find("torch:_assert_async") or (
    lambda holds, _: holds.new_empty(1).gather(0, (~holds).long().view(1))
)
any_autocast_enabled: Callable[[], bool] = _find("torch._C:_is_any_autocast_enabled") or (
    lambda: torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
)
_get_precision = _find("torch._C:_get_fp32_precision_getter")
# `torch.backends.cuda.matmul.fp32_precision`, which takes several times as long.
matmul_precision: Callable[[], str] = (
    partial(_get_precision, "cuda", "matmul")
    if _get_precision
    else lambda: torch.backends.cuda.matmul.fp32_precision
)
# The SMs that PyTorch's products leave free. The launcher reads the same number in C++.
sm_carveout: Callable[[], int | None] = _find("torch._C:_get_sm_carveout_experimental") or (
    lambda: None
)


# Autograd and torch.func


class _Probe(torch.autograd.Function):
    """It has no `setup_context`, so the transforms refuse it."""

    @staticmethod
    def forward(ctx: object) -> None:
        pass


def _raises(probe: Callable[..., object], *args: object) -> bool:
    try:
        probe(*args)
    except (RuntimeError, TypeError):
        return True
    return False


transforms_are_active: Callable[[], bool] = _find(
    "torch._C:_are_functorch_transforms_active"
) or partial(_raises, _Probe.apply)
any_requires_grad: Callable[..., bool] = _find("torch._C:_any_requires_grad") or (
    lambda *args: any(isinstance(x, Tensor) and x.requires_grad for x in args)
)

if _find("torch.autograd.forward_ad:_current_level") is not None:

    def is_transformed() -> bool:
        """Whether forward-mode AD or a `torch.func` transform is active."""
        return forward_ad._current_level >= 0 or transforms_are_active()

else:

    def is_transformed() -> bool:
        # Only inside a dual level does `unpack_dual` look at its argument.
        return _raises(forward_ad.unpack_dual, None) or transforms_are_active()


_included_keys = _find("torch._C:_dispatch_tls_local_include_set")
_is_key_excluded = _find("torch._C:_dispatch_tls_is_dispatch_key_excluded")
# Each dispatch mode, tracer and transform adds a key to these, and inference mode takes one away.
_USUAL_KEYS = DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
_AUTOGRAD = DispatchKey.AutogradFunctionality


def dispatch_is_usual() -> bool:
    """Whether this thread's calls on plain tensors surely meet only autocast and reverse mode."""
    return (
        _included_keys is not None
        and _is_key_excluded is not None
        and not (has_function_mode() or _is_key_excluded(_AUTOGRAD))
        and _included_keys() == _USUAL_KEYS
        and not is_transformed()
    )


# Of `torch.func`. One may outlive its transform. A plain tensor may pass for one.
is_wrapper: Callable[[Tensor], bool] = _find("torch._C:_functorch.is_functorch_wrapped_tensor") or (
    lambda _: True
)


def version_of(x: Tensor) -> int:
    """How often it was changed in place, or 0 where that is not known."""
    return 0 if is_dynamo_compiling() or x.is_inference() else getattr(x, "_version", 0)


def base_of(x: Tensor) -> Tensor:
    """The tensor that it is known to be a view of, or itself."""
    base: Tensor | None = getattr(x, "_base", None)
    return x if base is None else base


_graph_task = _find("torch._C:_current_graph_task_id")


def is_in_backward() -> bool:
    """Whether this thread is known to be running a backward pass."""
    return _graph_task is not None and _graph_task() != -1


_saved_tensor_hooks = _find("torch._C:_autograd._top_saved_tensors_default_hooks")
_will_execute = _find("torch._C:_will_engine_execute_node")


def has_saved_tensor_hooks() -> bool:
    """Whether hooks, such as checkpointing's, are known to pack what autograd saves."""
    return _saved_tensor_hooks is not None and _saved_tensor_hooks(False) is not None


def only_accumulates(leaf: Tensor) -> bool:
    """Whether this backward pass surely adds the leaf's gradient to `.grad`, and no hook sees it.

    DDP's hooks, which are in C++, read only `.grad`, and run even if the gradient is None.
    """
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    if _will_execute is None or any(getattr(leaf, name, True) for name in names):
        return False
    node = torch.autograd.graph.get_gradient_edge(leaf).node
    try:
        if not _will_execute(node):
            return False
    except RuntimeError:  # `torch.autograd.grad` is to return the gradient.
        return False
    for register in (node.register_prehook, node.register_hook):
        # Only a handle leads to a node's other hooks.
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref() or ()) != 1:
                return False
    return True


# Its `apply` records one node, and leaves the transforms to the dispatcher.
SingleLevelFunction: type[torch.autograd.Function] = (
    _find("torch.autograd.function:_SingleLevelFunction") or torch.autograd.Function
)
allow_single_level: _Guard = _needed_for(
    "torch.func", "torch._functorch.utils:enable_single_level_autograd_function"
)
set_forward_grad_enabled: _Guard = _needed_for(
    "torch.func and forward-mode AD", "torch.autograd.forward_ad:_set_fwd_grad_enabled"
)
add_batch_dim: Callable[[Tensor, int, int], Tensor] = _needed_for(
    "vmap", "torch._C:_functorch._add_batch_dim"
)
unwrap_batched: Callable[[Tensor, int], tuple[Tensor, int | None]] = _needed_for(
    "vmap", "torch._C:_functorch._unwrap_batched"
)
current_level: Callable[[], int] = _needed_for("vmap", "torch._C:_functorch.current_level")


# Modules and modes

_any_global_hook = _find("torch.nn.modules.module:_has_any_global_hook")
_HOOKS = {"_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"}
_GLOBAL_HOOKS = [_find(f"torch.nn.modules.module:_global{name}") for name in sorted(_HOOKS)]
_CAN_SEE_HOOKS = _any_global_hook is not None and vars(nn.Module()).keys() >= _HOOKS


def has_hooks(*modules: nn.Module) -> bool:
    """Whether calling one of `modules` may run a hook, its own or a global one."""
    if not _CAN_SEE_HOOKS:
        return True
    for x in modules:
        if x._forward_pre_hooks or x._forward_hooks or x._backward_pre_hooks or x._backward_hooks:
            return True
    return bool(_any_global_hook()) and not _global_hooks_only_watch()


_frame_callback = _find("torch._C:_dynamo.eval_frame.get_eval_frame_callback") or (lambda: True)


def may_be_compiled(*modules: nn.Module) -> bool:
    """Whether Dynamo may take a call of one of them, though it has not taken the caller."""
    for x in modules:
        if getattr(x, "_compiled_call_impl", True) is not None:
            return True
    return _frame_callback() is not None


def _global_hooks_only_watch() -> bool:
    """`FlopCounterMode` has such hooks, to learn which module is running."""
    if is_dynamo_compiling() or None in _GLOBAL_HOOKS:
        return False
    owners = (getattr(hook, "__self__", None) for hooks in _GLOBAL_HOOKS for hook in hooks.values())
    return all(type(owner).__module__ == "torch.utils.module_tracker" for owner in owners)


# Stands for the modes on a stack that cannot be read.
UNKNOWN_MODE = object()
has_function_mode = _find("torch._C:_is_torch_function_mode_enabled") or (
    lambda: torch.overrides.has_torch_function_unary(None)
)
_function_mode_count = _find("torch._C:_len_torch_function_stack")
_function_mode_at = _find("torch._C:_get_function_stack_at")


def function_modes() -> tuple[object, ...]:
    """The active `TorchFunctionMode`s, outermost first."""
    if not has_function_mode():
        return ()
    if _function_mode_count is None or _function_mode_at is None:
        return (UNKNOWN_MODE,)
    return tuple(_function_mode_at(i) for i in range(_function_mode_count()))


_dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")


def has_recording_mode() -> bool:
    """Whether a `TorchDispatchMode` of PyTorch's may be active: a tracer, or checkpointing's."""
    return _dispatch_modes is None or any(
        type(mode).__module__.startswith("torch.") for mode in _dispatch_modes()
    )


def without_modes() -> AbstractContextManager[object]:
    """No `TorchDispatchMode` sees the calls inside."""
    return exclude_keys(DispatchKeySet(DispatchKey.Python))


def dispatch_mode() -> Any:
    """`TorchDispatchMode`, for modes that Dynamo never meets: they need not import it."""
    name = "torch.utils._python_dispatch:TorchDispatchMode"
    if (base := _find(name)) is None:
        _refuse(name, "epilogue()")
    return type(base.__name__, (base,), {"_should_skip_dynamo": classmethod(lambda _: False)})


# Tensor subclasses and sharded modules

# Where fake and functional tensors are defined. Those of another module stay with PyTorch's layers.
TRACERS_TENSORS = "torch._subclasses."
make_wrapper_subclass: Callable[..., Any] = _needed_for(
    "a quantized layer's weight, and lazy logits", "torch:Tensor._make_wrapper_subclass"
)
without_subclass_functions: _Guard = _needed_for(
    "a quantized layer's weight in compiled code, and lazy logits",
    "torch._C:DisableTorchFunctionSubclass",
)


def gathered_dtype(module: nn.Module) -> torch.dtype | None:
    """The dtype to which FSDP2 casts the parameters of a sharded module, if it is known to."""
    try:
        dtype: torch.dtype | None = module._get_fsdp_state()._mp_policy.param_dtype  # type: ignore[operator]
    except AttributeError:
        return None
    return dtype


FSDP = "torch.distributed.fsdp"
fsdp = _Late(
    "FP8 weights under FSDP2",
    Parameter=f"{FSDP}._fully_shard._fsdp_param:FSDPParam",
    Group=f"{FSDP}._fully_shard._fsdp_param_group:FSDPParamGroup",
)


def before_fsdp_frees(callback: Callable[[list[Tensor]], None]) -> None:
    """Calls back with a parameter's gathered tensors, whose storages the next gather refills."""
    free = fsdp.Parameter.free_unsharded_param

    @wraps(free)
    def watched(parameter: Any) -> None:
        callback(parameter.all_gather_outputs)
        free(parameter)

    fsdp.Parameter.free_unsharded_param = watched


class ShardedParameter:
    """FSDP2's record of a parameter. Making one raises AttributeError if that has changed."""

    def __init__(self, group: Any, record: Any, will_be_root: bool = False) -> None:
        self._group, self._record, self._will_be_root = group, record, will_be_root
        owners = record._module_info
        self.module: Any = owners.module
        self.name: str = owners.param_name
        self.modules: set[nn.Module] = {owners.module, *owners.shared_modules}
        # For our own entries.
        self.notes: dict[str, Any] = vars(record)
        # Under tensor parallelism, that of this rank's part.
        self.shape: torch.Size = record._orig_size
        self.mesh: Any = record.shard_mesh
        self.shards: int = getattr(record.mesh_info, "shard_mesh_size", 1)
        self.axis: int = record.fsdp_placement.dim
        self.is_distributed: bool = record.is_dtensor
        self.is_offloaded: bool = record.offload_to_cpu
        self.was_called: bool = group._reset_sharded_params
        _ = self.local, self.gathered_dtype, self.phase, self.reshards, self.reshards_to_fewer
        _ = record.all_gather_outputs, record._sharded_local_tensor, record._init_extensions

    @property
    def local(self) -> Tensor:
        local: Tensor = self._record.sharded_param._local_tensor
        return local

    @property
    def gathered_dtype(self) -> torch.dtype:
        planned = self._record.mp_policy.param_dtype
        return getattr(self._record, "param_dtype", planned) or self.local.dtype

    @property
    def phase(self) -> str:
        """IDLE, FORWARD, PRE_BACKWARD or POST_BACKWARD. A prefetch has that of its use."""
        name: str = self._group._training_state.name
        return name

    @property
    def reshards(self) -> bool:
        """After a forward pass."""
        return self._group._reshard_after_forward and not self._will_be_root

    @property
    def reshards_to_fewer(self) -> bool:
        return bool(self._group._use_post_forward_mesh)

    def forget_outputs(self) -> None:
        """Lets the next all-gather carry other sizes and dtypes than the last."""
        self._record.all_gather_outputs = []

    def extend(self, before: Callable[..., Any], after: Callable[..., Any]) -> None:
        """Gives it the two hooks of an all-gather extension."""
        self.notes["cutlass_hooks"] = {"fsdp_pre_all_gather": before, "fsdp_post_all_gather": after}
        self._record.__class__ = _with_hooks(self._record.__class__)
        self._record._init_extensions()


@cache
def _with_hooks(kind: type) -> type:
    """FSDP2 looks for them on the shard, where a load would lose them and a pickle take them."""

    def alias(record: Any) -> Tensor:
        shard: Tensor = record.sharded_param._local_tensor.detach()
        vars(shard).update(record.cutlass_hooks)
        return shard

    return type(kind.__name__, (kind,), {"_sharded_local_tensor": property(alias)})


def _parameters_of(group: Any, will_be_root: bool = False) -> list[ShardedParameter]:
    """Failing this, they are gathered in high precision."""
    try:
        return [ShardedParameter(group, x, will_be_root) for x in group.fsdp_params]
    except AttributeError:
        return []


def sharded_parameters(model: nn.Module) -> Iterator[ShardedParameter]:
    """Those that FSDP2 gathers. By default it does not reshard the outermost module."""
    inner: set[nn.Module] = set()
    for module in model.modules():
        with suppress(AttributeError):
            state = module._get_fsdp_state()  # type: ignore[operator]
            is_new_root = state._is_root is None and module not in inner
            inner.update(module.modules())
            for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
                yield from _parameters_of(group, is_new_root and state._auto_reshard_after_forward)


def before_fsdp_gathers(callback: Callable[[ShardedParameter], None]) -> None:
    """Calls back for each parameter once FSDP2 has settled its settings, before its first use."""
    initialize = fsdp.Group.lazy_init

    @wraps(initialize)
    def watched(group: Any) -> None:
        is_first = not getattr(group, "_reset_sharded_params", True)
        initialize(group)
        for parameter in _parameters_of(group) if is_first else ():
            callback(parameter)

    fsdp.Group.lazy_init = watched


def remove_forward_pre_hook(module: nn.Module, hook: Callable[..., object]) -> None:
    """For a hook whose handle is gone, as a copied module's is."""
    hooks = getattr(module, "_forward_pre_hooks", {})
    for key in [key for key, each in hooks.items() if each is hook]:
        del hooks[key]


# torch.compile. The modules of DYNAMO_REGISTRY and PARTITIONER may never be imported.

DYNAMO_REGISTRY = "torch._dynamo.backends.registry"
PARTITIONER = "torch._functorch.partitioners"

_set_strategy = _find("torch._C:_dynamo.eval_frame.set_code_exec_strategy")
_Strategy = _find("torch._C:_dynamo.eval_frame._FrameExecStrategy")
_SKIP = _find("torch._C:_dynamo.eval_frame._FrameAction.SKIP")


def hidden_from_dynamo(function: Function) -> Function:
    """Like `torch.compiler.disable`, which would take over a second to import Dynamo."""
    if _set_strategy and _Strategy and _SKIP is not None:
        _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))
        return function

    @wraps(function)
    def disabled(*args: Any, **kwargs: Any) -> Any:
        run = torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function
        return run(*args, **kwargs)

    return disabled  # type: ignore[return-value]


def constant_for_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing Dynamo.

    A Dynamo that does not know the mark traces the function, or runs it after a graph break.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_tracer_at_work() -> bool:
    """Also in Dynamo's own code, where some releases' `is_compiling` is false."""
    context = _find("torch._guards:TracingContext.try_get")
    return torch.compiler.is_compiling() or bool(context and context())


def recompile_on_change(function: Callable[[], bool | int]) -> bool:
    """Guards the frame that Dynamo is compiling on what `function` returns, if it can.

    `function` must be at the top level of its module.
    """
    imported, attribute, called = (
        _find(f"torch._dynamo.source:{name}")
        for name in ("ImportSource", "AttrSource", "CallFunctionNoArgsSource")
    )
    install = _find("torch._dynamo.guards:install_guard")
    equals = _find("torch._dynamo.guards:GuardBuilder.EQUALS_MATCH")
    context = _find("torch._guards:TracingContext.try_get")
    if not (imported and attribute and called and install and equals and context and context()):
        return False
    package, *path = f"{function.__module__}.{function.__name__}".split(".")
    install(called(reduce(attribute, path, imported(package))).make_guard(equals))
    return True


@constant_for_dynamo
def let_dynamo_call_proxies() -> None:
    """Dynamo leaves out a few of the ways in which Python reaches an object that is no tensor.

    Failing this, `~x`, `+x` and four activations in an epilogue break the graph.
    """
    if overridable := _find("torch._dynamo.variables.torch:get_overridable_functions"):
        names = ("hardsigmoid", "hardswish", "sigmoid", "tanh")
        overridable().update(getattr(nn.functional, name) for name in names)
    builtin = _find("torch._dynamo.variables.builtin:BuiltinVariable")
    of_object = _find("torch._dynamo.variables.user_defined:UserDefinedObjectVariable")

    def unary(method: str, _: object, translator: object, x: Any) -> Any:
        return x.call_method(translator, method, [], {}) if isinstance(x, of_object) else None

    for name in ("invert", "neg", "pos") if builtin and of_object else ():
        if not hasattr(builtin, f"call_{name}"):
            setattr(builtin, f"call_{name}", lambda *args, name=name: unary(f"__{name}__", *args))


def name_backend(name: str, entry_point: object) -> None:
    """Failing this, Dynamo knows the backend only where the package is installed."""
    if (backends := _find(f"{DYNAMO_REGISTRY}:_BACKENDS")) is not None:
        backends.setdefault(name, entry_point)


def add_costly_ops(ops: list[OpOverload]) -> None:
    """The partitioner builds its list of costly ops in a function, and has no way to add one.

    Failing this, a backward pass under a memory budget may recompute them sooner than it should.
    """
    if (pytorch_op_list := _find(f"{PARTITIONER}:get_default_op_list")) is None:
        return

    @wraps(pytorch_op_list)
    def op_list(*args: Any, **kwargs: Any) -> Any:
        op_types = pytorch_op_list(*args, **kwargs)
        with suppress(AttributeError):
            op_types.compute_intensive_ops.update(op.overloadpacket for op in ops)
        return op_types

    vars(sys.modules[PARTITIONER])["get_default_op_list"] = op_list


def is_erased(node: "torch.fx.Node") -> bool:
    erased: bool | None = getattr(node, "_erased", None)
    return node not in node.graph.nodes if erased is None else erased


def _aten(name: str) -> Any:
    """No graph holds an op that is gone, so any other object serves in its place."""
    return _find(f"torch:ops.aten.{name}.default") or object()


# What Dynamo records for `F.pad`.
NATIVE_PAD = _find("torch._C:_nn.pad") or nn.functional.pad
ATEN_UNSAFE_VIEW = _aten("_unsafe_view")
ATEN_TO_COPY = _aten("_to_copy")
ATEN_SCALED_MM = _aten("_scaled_mm")
ATEN_SCALED_MM_V2 = _aten("_scaled_mm_v2")
ATEN_GROUPED_MM = _aten("_grouped_mm")
ATEN_SCALED_GROUPED_MM = _aten("_scaled_grouped_mm")

inductor = _Late(
    'backend="cutlass"',
    ConcatKernel="torch._inductor.ir:ConcatKernel",
    CustomGraphPass="torch._inductor.custom_graph_pass:CustomGraphPass",
    TensorBox="torch._inductor.ir:TensorBox",
    V="torch._inductor.virtualized:V",
    Wrapper="torch:_TorchCompileInductorWrapper",
    as_storage_and_layout="torch._inductor.ir:as_storage_and_layout",
    clone="torch._inductor.lowering:clone",
    compile_fx="torch._inductor.compile_fx:compile_fx",
    config="torch._inductor.config",
    convert_shape="torch._inductor.utils:convert_shape_to_inductor",
    counters="torch._dynamo.utils:counters",
    enable_python_dispatcher="torch._dispatch.python:enable_python_dispatcher",
    hash_files="torch._inductor.custom_graph_pass:get_hash_for_files",
    joint_patterns="torch._inductor.fx_passes.joint_graph:patterns",
    needs_realized_inputs="torch._inductor.lowering:needs_realized_inputs",
    register_lowering="torch._inductor.lowering:register_lowering",
    select_decompositions="torch._inductor.decomposition:select_decomp_table",
    reset_cuda_graphs="torch._inductor.cudagraph_trees:reset_cudagraph_trees",
)


def listed_passes(passes: object) -> list[Any] | None:
    """What one of Inductor's options for custom passes holds, or None if it can hold only one."""
    listed = _find("torch._inductor.custom_graph_pass:get_custom_graph_passes")
    return listed and list(listed(passes))


# AOTInductor

AOT_SERIALIZER = "torch._inductor.extern_node_serializer"
aot_inductor = _Late(
    "dtype arguments, such as out_dtype, under AOTInductor",
    dtypes="torch._export.serde.serialize:_SERIALIZE_TO_TORCH_DTYPE",
    serialize=f"{AOT_SERIALIZER}:extern_node_json_serializer",
)


def edit_aot_calls(edit: Callable[[str], str]) -> None:
    """Passes each package's list of calls through `edit`. Only torch 2.11 and 2.12 get here."""
    serialize = aot_inductor.serialize
    vars(sys.modules[AOT_SERIALIZER])[serialize.__name__] = lambda calls: edit(serialize(calls))


# DTensor

dtensor = _Late(
    "DTensor",
    expand_to_mesh="torch.distributed.tensor._ops.utils:expand_to_full_mesh_op_strategy",
)


def process_group(name: str | None) -> Any:
    """The group that has this `group_name`."""
    resolver = "torch.distributed.distributed_c10d:_resolve_process_group"
    return _needed_for("a head that is split over the vocabulary", resolver)(name)


def register_strategy(
    op: OpOverload, strategy: Callable[[Any], Any], first_static: int, keywords: list[str]
) -> None:
    """Failing this, DTensor raises when it meets the op, and says that it has no strategy."""
    propagator = "torch.distributed.tensor:DTensor._op_dispatcher.sharding_propagator"
    register = _find(f"{propagator}.register_op_strategy")
    cached_by = _find("torch.distributed.tensor._op_schema:RuntimeSchemaInfo")
    if register and cached_by:
        register(op, strategy, cached_by(first_static, keywords or None))
