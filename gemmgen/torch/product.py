"""One call of an operator, as every rule for the operators sees it."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmgen.arrays import torch_private
from gemmgen.arrays.array import parse_dtype
from gemmgen.arrays.quantized import Quantized
from gemmgen.arrays.taken import Taken
from gemmgen.calls import shapes
from gemmgen.calls.options import SUBSCRIPTS, settings_of
from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError
from gemmgen.model.formula import Reduction
from gemmgen.model.quantization import product_type, scales_of
from gemmgen.model.spec import Compute
from gemmgen.model.subscripts import terms_of
from gemmgen.torch import rehearsal, settings
from gemmgen.torch.epilogues import trace_from
from gemmgen.torch.frames import Frame
from gemmgen.torch.packing import NUMBERS, mapped, packed, tensors_in, unpacked
from gemmgen.torch.picking import is_quantized, source_of, with_source
from gemmgen.tracing.activations import GATED

_AFTER_THE_SUMS = ("epilogue", "extras", "scale_d", "out_dtype")
_WRAPPED = {"a": 0, "b": 1, "bias": 3}
_ALPHA = 6


class Product(NamedTuple):
    """The arguments of `gemm_ragged`, or with no offsets those of `gemm`.

    `more` has any other options of the plain call. Its `epilogue` is a text, and its `out_dtype` a
    tuple. Its `batch_axis` says only how the results lie in memory, and its `settings` are those to
    run under. If `more` is None, no operand is taken or quantized, and `alpha` is a number.
    """

    a: Any
    b: Any
    offsets: Tensor | None
    bias: Any = None
    activation: str | None = None
    gate: str | None = None
    alpha: Any = 1
    out_dtype: torch.dtype | None = None
    compute: Compute = "strict"
    more: dict[str, Any] | None = None

    def option(self, name: str) -> Any:
        return None if self.more is None else self.more.get(name)

    def changed(self, **options: Any) -> "Product":
        """The call with these options in place of its own. None takes one away."""
        own = {name: options.pop(name) for name in self._fields if name in options}
        if options and (self.more is not None or any(x is not None for x in options.values())):
            both = (self.more or {}) | options
            own["more"] = {name: x for name, x in both.items() if x is not None}
        return self._replace(**own)

    @property
    def options(self) -> dict[str, Any]:
        """Its options as the plain call takes them, without defaults, which cost host time."""
        each = zip(_OPTIONS, self[3:], _DEFAULTS, strict=False)
        options: dict[str, Any] = {name: x for name, x, default in each if x is not default}
        if self.more:
            options |= self.more
            options.pop("batch_axis", None)
            if "epilogue" in options:
                options["epilogue"] = trace_from(options["epilogue"])
        return options

    @property
    def dtype(self) -> torch.dtype:
        """The factors' type, as far as sums and results go. A quantized one follows the other."""
        a, b = self.a, self.b
        if self.more is None or not (is_quantized(a) or is_quantized(b)):
            return a.dtype if a.dtype == b.dtype or not b.dtype.is_complex else b.dtype
        return _type_with_scales(source_of(a).dtype, source_of(b).dtype)

    @property
    def tensors(self) -> Sequence[Tensor | None]:
        return self[:4] if self.more is None else tensors_in(tuple(self))

    def mapped(self, function: Callable[[Tensor], Any]) -> "Product":
        return Product(*mapped(function, tuple(self)))

    @property
    def outputs(self) -> int:
        """The length of the tuple that it returns, or 0 for a lone tensor."""
        return 0 if self.more is None else len(self.more.get("out_dtype", ()))

    @property
    def packed(self) -> tuple[Any, ...]:
        """Its fields as the arguments of an operator that takes offsets."""
        if self.more is None:
            return *self[:-1], [], None, None, None
        own, more = [getattr(self, name) for name in _FIELDS], {**self.more}
        for name, place in _WRAPPED.items():
            if isinstance(own[place], (Taken, Quantized)):
                more[name], own[place] = with_source(own[place], None), source_of(own[place])
        if not isinstance(self.alpha, NUMBERS):
            more["alpha"], own[_ALPHA] = self.alpha, 1
        tensors, *numbers, form = packed(more)
        return *own, tensors, *[x if len(x) else None for x in numbers], form

    def dispatch(self, keys: Any = None) -> Any:
        """Calls its operator, or with `keys` continues from those."""
        if (held := settings.of_a_backward_pass()) and not self.option("settings"):
            return self.changed(settings=held).dispatch(keys)
        # The dispatcher overlooks an optional list, even if only its tensors are mapped.
        if self.more is not None and (self.outputs or torch_private.may_be_transformed()):
            return self.of_list(_sent("_several", keys, self.packed))
        own = self[:-1] if self.more is None else self.packed
        if self.offsets is None:
            return _sent("gemm", keys, own[:2] + own[3:])
        return _sent("gemm_ragged", keys, own)

    def of_list(self, results: Any) -> Any:
        """What the function returns, given a list of results, or torch.fx's stand-in for one."""
        return tuple([results[i] for i in range(self.outputs)]) if self.outputs else results[0]

    @property
    def split(self) -> str:
        """The axis that offsets cut, if there are any."""
        return "" if self.offsets is None else shapes.ragged_split(self.a.shape, self.b.shape)

    @property
    def goes_on(self) -> bool:
        """Whether anything follows its sums and their activation."""
        return self.more is not None and not self.more.keys().isdisjoint(_AFTER_THE_SUMS)

    @property
    def linear(self) -> "Product":
        """The call that gives what the activation or the epilogue takes."""
        if self.more is None:
            return self._replace(activation=None, gate=None)
        nothing = dict.fromkeys(("activation", "gate", "config", "batch_axis"))
        more = {name: x for name, x in self.more.items() if name not in _AFTER_THE_SUMS}
        return self._replace(more=more).changed(out_dtype=self.sums_type, **nothing)

    @property
    def label_sizes(self) -> dict[str, Any]:
        """The size of each label of a contraction."""
        (a, b), _ = terms_of(self.option(SUBSCRIPTS))
        left, right = (
            dict(zip(a, self.a.shape, strict=True)),
            dict(zip(b, self.b.shape, strict=True)),
        )
        shared = {x: torch.broadcast_shapes([left[x]], [right[x]])[0] for x in a if x in b}
        return left | right | shared

    @property
    def sums_shape(self) -> tuple[Any, ...]:
        """The shape of the sums. Sizes may be symbolic, so nothing here tests one."""
        a, b = self.a.shape, self.b.shape
        if subscripts := self.option(SUBSCRIPTS):
            sizes = self.label_sizes
            return tuple([sizes[x] for x in terms_of(subscripts).output])
        if self.offsets is not None:
            batch = self.offsets.shape if len(a) == len(b) else ()
        elif (ends := self.option("segments")) is not None:
            batch = ends.shape
        else:
            batch = torch.broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
        return *batch, *a[-2:-1], *b[1:][-1:]

    @property
    def shape(self) -> tuple[Any, ...]:
        """The shape of a result that is not reduced."""
        whole = self.sums_shape
        has_columns = len(whole) > 0 if self.option(SUBSCRIPTS) else len(self.b.shape) > 1
        is_gated = (self.gate or self.activation in GATED) and has_columns
        return (*whole[:-1], whole[-1] // 2) if is_gated else whole

    @property
    def frame(self) -> Frame:
        if self.option(SUBSCRIPTS):
            return Frame.of_a_contraction(self.shape)
        return Frame.of(self.shape, self.a.shape, self.b.shape, self.offsets)

    @property
    def reductions(self) -> Sequence[Reduction | None]:
        """Each result's reduction, or None where it has none."""
        text = self.option("epilogue")
        return (text and trace_from(text).formula.reductions) or (None,) * (self.outputs or 1)

    @property
    def result_types(self) -> list[torch.dtype]:
        asked = self.option("out_dtype") or (self.out_dtype,)
        return [
            rehearsal.reduced_type(self._by_name, self.dtype, i)
            if y
            else x or _default_type(self.dtype)
            for i, (x, y) in enumerate(zip(asked, self.reductions, strict=True))
        ]

    @property
    def sums_type(self) -> torch.dtype:
        """The type in which the sums are kept for the backward pass."""
        if self.more is None:
            return self.out_dtype or _default_type(self.dtype)
        if "c" in self.more:
            return self.more["c"].dtype
        # Rounding would make ties for a maximum, which share its gradient.
        results = zip(self.result_types, self.reductions, strict=True)
        types = [x for x, y in results if y is None or y.function == "max"]
        return reduce(torch.promote_types, types, _default_type(self.dtype))

    def unset_results(self) -> list[Tensor]:
        like, shape = source_of(self.a), self.shape

        def unset(dtype: torch.dtype, reduction: Reduction | None) -> Tensor:
            if reduction is None and self.option("batch_axis"):
                strides = 1, shape[0] * shape[2], shape[0]
                return like.new_empty_strided(shape, strides, dtype=dtype)
            own = shape if reduction is None else self.frame.reduced_shape(reduction.axis)
            return like.new_empty(own, dtype=dtype)

        return [*map(unset, self.result_types, self.reductions)]

    def checked_gate(self) -> str | None:
        """The order of the gate. It refuses what should not follow the sums."""
        gate = _gate(self.activation, self.gate, self.more is not None and "epilogue" in self.more)
        is_odd = gate and (self.split == "n" or not _is_even(self.b.shape))
        if is_odd or self.more is not None or self.dtype.is_complex:
            self.check()
        return gate

    def check(self, shape_of: rehearsal.ShapeOf = lambda x: x.shape) -> None:
        """Raises what the real call would for these types and shapes."""
        rehearsal.check(self._by_name, shape_of)
        if self.option("batch_axis") and any(x and x.axis != "mn" for x in self.reductions):
            raise ArgumentError("epilogue reduces along an axis, which needs batch_axis=0")

    @property
    def _by_name(self) -> dict[str, Any]:
        given = dict(zip(_FIELDS, self, strict=False)) | (self.more or {})
        given.pop("settings", None)
        return given | {"batch_axis": 0}


_FIELDS = Product._fields[:-1]
_DEFAULTS = tuple(Product._field_defaults.values())
_COUNT, _OPTIONS = len(_FIELDS), _FIELDS[3:]


def ragged(*arguments: Any) -> Product:
    """The Product that the arguments of `gemm_ragged` make. The dispatcher leaves defaults out."""
    if len(arguments) <= _COUNT:
        return Product(*arguments)
    if len(arguments) < _COUNT + 4 or arguments[-1] is None:
        return Product(*arguments[:_COUNT])
    own, more = [*arguments[:-4]], unpacked(*arguments[-4:])
    for name, place in _WRAPPED.items():
        if name in more:
            own[place] = with_source(more.pop(name), own[place])
    own[_ALPHA] = more.pop("alpha", own[_ALPHA])
    return Product._make((*own, more))


def strided(a: Any, b: Any, *rest: Any) -> Product:
    """The Product that the arguments of `gemm` make."""
    return (Product if len(rest) <= len(_OPTIONS) else ragged)(a, b, None, *rest)


def _sent(name: str, keys: Any, arguments: tuple[Any, ...]) -> Any:
    operator = _operator(name)
    return operator(*arguments) if keys is None else operator.redispatch(keys, *arguments)


@cache
def _operator(name: str) -> Any:
    return getattr(torch.ops.gemmgen, name).default


def _is_even(b: Sequence[Any]) -> bool:
    return len(b) > 1 and not (rehearsal.example_of(b[-1]) or 0) % 2


@cache
def _gate(activation: str | None, gate: str | None, has_epilogue: bool) -> str | None:
    epilogue = (lambda *x: x) if has_epilogue else None
    return settings_of({"activation": activation, "gate": gate, "epilogue": epilogue}).gate


@cache
def _type_with_scales(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    dtypes = {"a": parse_dtype("a", a), "b": parse_dtype("b", b), scales_of("b"): DType.FLOAT32}
    return getattr(torch, product_type(dtypes).value)


@cache
def _default_type(factors: torch.dtype) -> torch.dtype:
    return getattr(torch, parse_dtype("a", factors).outputs[0].value)
