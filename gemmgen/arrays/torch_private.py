"""Every private name of PyTorch's that gemmgen uses, and what happens in a release without it.

Importing this module does not import PyTorch.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, TypeVar

from gemmgen.arrays import dynamo_values
from gemmgen.model.errors import ArgumentTypeError, Error

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")

_DYNAMO = "torch._dynamo"
_ONE_LEVEL = "_functorch.utils.enable_single_level_autograd_function"


@cache
def _found(path: str) -> Any:
    try:
        return operator.attrgetter(path)(sys.modules["torch"])
    except AttributeError:
        return None


def stream_finder(ordinal: int, public: Callable[[], int]) -> Callable[[], int]:
    """What gives the current stream's handle, fifty times as soon as the `public` way."""
    raw = _found("_C._cuda_getCurrentRawStream")
    return partial(raw, ordinal) if raw else public


def allocator(
    ordinal: int, dtype: Any, stream: Any, public: Callable[..., Any]
) -> Callable[..., Any]:
    """What makes a tensor of a shape and strides on a GPU, quicker than the `public` way.

    Inductor's allocator takes half as long as torch.empty, but only on the current device. And
    torch.cuda.stream takes several launches' time to make a `stream` current and back.
    """
    names = "_dynamo.guards._empty_strided_cuda", "_cuda_getDevice", "_cuda_getCurrentStream"
    found = [_found(f"_C.{x}") for x in (*names, "_cuda_setStream")]
    if not all(found):
        return public
    empty, device, current, make_current = found

    def here(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return empty(shape, strides, dtype) if device() == ordinal else public(shape, strides)

    def on_the_stream(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        if device() != ordinal:
            return public(shape, strides)
        before = current(ordinal)
        try:
            make_current(*wanted)
            return empty(shape, strides, dtype)
        finally:
            make_current(*before)

    wanted = () if stream is None else (stream.stream_id, stream.device_index, stream.device_type)
    return on_the_stream if wanted else here


def version_bumper(public: Callable[[Any], object]) -> Callable[[Any], object]:
    return _found("_C._increment_version") or public


def guard(tensors: Sequence[Any], has_fixed_sizes: bool) -> Callable[..., bool] | None:
    """Returns a test that other tensors, and the thread's modes, are as these are now in all but
    their addresses, and perhaps sizes and strides. Without one, every call is checked in full."""
    guards, forward_ad = _found("_C._dynamo.guards.TensorGuards"), _found("autograd.forward_ad")
    if guards is None or may_have_tangents() or may_have_modes():
        return None
    count_modes = _found("_C._len_torch_dispatch_stack")

    def checker(*alike: Any) -> Any:
        free = None if has_fixed_sizes else [[None] * x.dim() for x in alike]
        return guards(*alike, dynamic_dims_sizes=free, dynamic_dims_strides=free).check

    # Dynamo's guards refuse a tensor that is given twice.
    is_repeated = len({*map(id, tensors)}) < len(tensors)
    check = partial(_all_pass, [*map(checker, tensors)]) if is_repeated else checker(*tensors)
    # They overlook dispatch modes.
    return lambda *others: forward_ad._current_level < 0 and not count_modes() and check(*others)


def _all_pass(checks: Sequence[Callable[..., bool]], *tensors: Any) -> bool:
    return all(map(operator.call, checks, tensors))


def base_of(tensor: Any) -> Any:
    """The tensor that this one is a view of, or else None."""
    return tensor._base if _found("Tensor._base") else None


def may_be_a_traced_view(tensor: Any) -> bool:
    """Whether it may be a view that the compiler will make again from its base."""
    traced = "_subclasses.functional_tensor.FunctionalTensor"
    is_base = _found(f"{traced}.is_base_tensor")
    return not is_base or (isinstance(tensor, _found(traced)) and not is_base(tensor))


def may_have_tangents() -> bool:
    """Whether forward-mode differentiation may be under way."""
    is_known = _found("autograd.forward_ad._current_level") is not None
    return not is_known or _found("autograd.forward_ad")._current_level >= 0


def may_have_modes() -> bool:
    """Whether any dispatch mode may be on, PyTorch's tracers included."""
    count = _found("_C._len_torch_dispatch_stack")
    early_count = _found("_ops._len_torch_dispatch_stack_pre_dispatch")
    functions = _found("_C._len_torch_function_stack")
    if not (count and early_count and functions):
        return True
    # Counting the early ones is slow, and they come with a function mode.
    return bool(count() or (functions() and early_count()))


def may_have_observers() -> bool:
    """Whether a dispatch mode other than the tracers' may be on, such as a checkpoint's policy."""
    if not may_have_modes():
        return False
    modes = _found("utils._python_dispatch._get_current_dispatch_mode_stack")
    return not modes or not all(x.is_infra_mode() for x in modes())


def watchers() -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Tests of whether a function mode, and the profiler, may be on. Neither has a dispatch key."""
    modes, profiler = (
        _found(f"_C.{x}") or (lambda: True)
        for x in ("_len_torch_function_stack", "_autograd._profiler_enabled")
    )
    return modes, profiler


def keys_finder(make: Callable[[Any], Value]) -> Callable[[Sequence[Any]], Value | None]:
    """Returns a function from tensors to `make(keys)`, for the dispatch keys that an operator on
    them would have.

    `make` is called once for each set. The function gives None for a subclass, or where operators
    may be watched in a way that has no key.
    """
    names = "_dispatch_tls_local_include_set", "_dispatch_tls_local_exclude_set", "_dispatch_keys"
    found = [_found(f"_C.{x}") for x in (*names, "DispatchKeySet.raw_repr")]
    (included, excluded, keys_of, number), (function_modes, is_profiled) = found, watchers()
    plain, made = frozenset([_found("Tensor"), _found("nn.Parameter")]), dict[Any, Value]()

    def find(tensors: Sequence[Any]) -> Value | None:
        if function_modes() or is_profiled():
            return None
        keys = included()
        for tensor in tensors:
            if type(tensor) in plain:
                keys |= keys_of(tensor)
            elif tensor is not None:
                return None
        keys -= excluded()
        if (key := number(keys)) not in made:
            made[key] = make(keys)
        return made[key]

    return find if all(found) else lambda tensors: None


def may_be_transformed() -> bool:
    """Whether one of torch.func's transforms may be on."""
    are_active = _found("_C._are_functorch_transforms_active")
    return not are_active or are_active()


def is_vectorized(tensor: Any) -> bool:
    """Whether it is mapped by the older vmap, which `torch.autograd.functional` still uses."""
    is_batched = _found("_C._functorch.is_legacy_batchedtensor")
    return bool(is_batched and is_batched(tensor))


@cache
def plain_types() -> frozenset[type]:
    """Tensors, and what PyTorch's compiler traces in their place."""
    traced = "_subclasses.fake_tensor.FakeTensor", "_subclasses.functional_tensor.FunctionalTensor"
    torch = sys.modules["torch"]
    return frozenset([torch.Tensor, torch.nn.Parameter, *filter(None, map(_found, traced))])


def apply_at_this_level(function: Any, *arguments: Any) -> Any:
    """Applies an autograd.Function from an operator's Autograd kernel.

    torch.func runs that kernel once for each transform, as it does PyTorch's own. Without the
    private switch it raises an error there.
    """
    if not (may_be_transformed() and (allowed := _found(_ONE_LEVEL))):
        return applier(function)(*arguments)
    with allowed():
        return applier(function)(*arguments)


@cache
def applier(function: Any) -> Callable[..., Any]:
    """An autograd.Function's `apply`, less what that does for torch.func's transforms."""
    base: Any = super(_found("autograd.Function"), function) if _found(_ONE_LEVEL) else function
    return base.apply  # type: ignore[no-any-return]


def example_of(number: Any) -> Any:
    """The value that a symbolic number has in the call that is being traced, or else None."""
    return getattr(getattr(number, "node", None), "hint", None)


def key_sharding_by_options(operators: Sequence[Any]) -> Callable[[], None] | None:
    """Returns what makes DTensor cache the operators' placements by every argument, or None.

    It would otherwise go by tensors and integers alone. Call that once they have their rules.
    """
    table = "DTensor._op_dispatcher.sharding_propagator.op_to_schema_info"
    keys = _found(f"distributed.tensor.{table}")
    key = _found("distributed.tensor._op_schema.RuntimeSchemaInfo")
    if keys is None or key is None:
        return None
    return lambda: keys.update(dict.fromkeys(operators, key(static_argnum=0, needs_pytree=True)))


def while_compiling(name: str, describe: Callable[..., Value], *arguments: Any) -> Value:
    """For code that Dynamo traces: `describe(*arguments)`, a text or a number, from plain Python.

    Dynamo's own guards would miss what that reads, such as a closure's numbers. So the guard is to
    run it again. In a release that this cannot reach into, the graph breaks here.
    """
    from torch._dynamo.comptime import comptime
    from torch.compiler import disable

    text = refusal = None
    comptime(_describe_now)
    if refusal is not None:
        raise ArgumentTypeError(refusal)
    found: Value = disable(describe)(*arguments) if text is None else text
    return found


def _describe_now(context: Any) -> None:
    """Sets `text` or `refusal` among the locals of `while_compiling`."""
    names = "variables.ConstantVariable", "source.GlobalStateSource", "guards._get_closure_vars"
    constant, anywhere, helpers = found = [_found(f"_dynamo.{x}") for x in names]
    if not all(found) or not _found(
        "_dynamo.guards.GuardBuilder.add_python_lambda_leaf_guard_to_root"
    ):
        return
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    given, output = tracer.symbolic_locals, tracer.output
    name, describe = (given[x].as_python_constant() for x in ("name", "describe"))
    sources: list[str] = []
    try:
        build = dynamo_values.builder(name, given["arguments"], output.side_effects, sources)
        scope = {"L": output.local_scope, "G": output.global_scope, **helpers()}
        arguments = build([eval(x, scope) for x in sources])
        with dynamo_values.refusing_stale_reads(name, arguments, output.side_effects):
            text = describe(*arguments)
    except AttributeError:
        return  # This release's variables are not as they were.
    except Error as error:
        given["refusal"] = constant.create(str(error))
        return

    def add_guard(guards: Any, _: Any) -> None:
        own = {**helpers(), "___is_same": lambda *x: describe(*build(x)) == text}
        test = f"___is_same({', '.join(sources)})"
        guards.add_python_lambda_leaf_guard_to_root([test], [f"{name} is unchanged"], own)

    output.guards.add(anywhere().make_guard(add_guard))
    given["text"] = constant.create(text)


def hidden_from_dynamo(function: Function) -> Function:
    """Does what torch.compiler.disable does, with no wrapper to slow each call, and no PyTorch."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    _hider.functions.append(function)
    if _DYNAMO in sys.modules:
        _hider.hide()
    return function


def traced_instead(function: Callable[..., Any], stand_in: Callable[..., Any]) -> None:
    """Has Dynamo trace `stand_in` where it meets the function, or is asked to compile that.

    The function needs no test of its own, which would slow each call. A release that ignores these
    attributes breaks its graph there.
    """
    vars(function).update(
        _torchdynamo_inline=stand_in,
        _torchdynamo_orig_callable=stand_in,
        _torchdynamo_wrapper_id=id(function),
    )


class _Hider:
    """Waits among the import system's finders until Dynamo is imported, and finds nothing."""

    def __init__(self) -> None:
        self.functions: list[Callable[..., Any]] = []

    def find_spec(self, name: str, *_: object) -> None:
        if name == _DYNAMO:
            self.hide()

    def hide(self) -> None:
        names = "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP"
        apply, strategy, skip = found = [_found(f"_C._dynamo.eval_frame.{x}") for x in names]
        for function in () if any(x is None for x in found) else self.functions:
            apply(function.__code__, strategy(skip, skip))


_hider = _Hider()
sys.meta_path.insert(0, _hider)
