"""What follows a product's sums, as a Stage with its operands, and its node in autograd's graph."""

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gemmgen.arrays import torch_private
from gemmgen.arrays.taken import Taken
from gemmgen.model.formula import Index, Kind, Reduction
from gemmgen.torch import elementwise, stages
from gemmgen.torch.elementwise import applied
from gemmgen.torch.frames import LIVE, Frame
from gemmgen.torch.packing import NUMBERS
from gemmgen.torch.picking import origin_of, scattered, source_of
from gemmgen.torch.product import Product
from gemmgen.torch.registry import below_autograd, library, needs_history
from gemmgen.torch.rehearsal import number_like
from gemmgen.torch.saving import as_configured, save, saved
from gemmgen.torch.stages import Kinds, Stage


class Ending(NamedTuple):
    """A Stage, its operands after the first, where those lie, and what is made of its results."""

    stage: Stage
    operands: Sequence[Any] = ()
    frame: Frame = Frame(())
    types: Sequence[torch.dtype] = ()
    reductions: Sequence[Reduction | None] = (None,)

    @staticmethod
    def of(call: Product, is_computed: bool) -> "Ending":
        """A call's Ending. Unless it `is_computed`, it serves only for gradients."""
        gate = call.checked_gate()
        # Past the last offset the sums are zero, which of the activations only sigmoid changes.
        if call.more is None and not (is_computed and call.activation == "sigmoid"):
            return _of_activation(call.activation, gate)
        frame, extras = call.frame, call.option("extras") or ()
        scales = call.option("scale_d")
        if not call.outputs or scales is None:
            scales = [scales] * (call.outputs or 1)
        tail = ""
        if frame.split:
            tail = "zero" if call.option("c") is None or gate else "c"
        stage = stages.after_product(
            *(call.activation, gate, call.option("epilogue"), tuple(map(_width, extras))),
            tuple(None if x is None else _width(x) for x in scales),
            tail,
        )
        scales = [frame.as_extra(x) for x in scales if x is not None]
        operands = [*extras, *scales, *[LIVE] * bool(tail)]
        return Ending(stage, operands, frame, call.result_types, call.reductions)

    def results(self, sums: Tensor) -> list[Tensor]:
        """Computes each result in a pass of its own, with the history that those passes give it."""
        offered = [sums, *[self.frame.spread(x, sums) for x in self.operands]]
        return [
            self.frame.reduced(self.values(i, offered, sums.dtype), reduction)
            if reduction
            else applied(stages.one_result(self.stage, i), offered, (self.types or [sums.dtype])[i])
            for i, reduction in enumerate(self.reductions)
        ]

    def values(self, result: int, offered: Sequence[Any], first: torch.dtype) -> Tensor:
        """The elements of a reduced result, before they are reduced."""
        found = applied(stages.one_result(self.stage, result), offered, self.wide(first))
        return _as_type(found, self.types[result])

    def wide(self, first: torch.dtype) -> torch.dtype:
        """The type of its arithmetic, given that of its first operand."""
        return reduce(torch.promote_types, (first, *self.types), torch.float32)

    def kinds(self, first: Any) -> Kinds:
        if not self.wide(first.dtype).is_complex:
            return ()
        return tuple(map(_kind, (first, *self.operands)))

    def read(self, first: Any, wanted: tuple[int, ...]) -> set[int]:
        """The operands that the gradients of the `wanted` ones are computed from."""
        maxima = [i for i, x in enumerate(self.reductions) if x and x.function == "max"]
        found = {x for i in maxima for x in stages.one_result(self.stage, i).places}
        return found | stages.read_backwards(self.stage, wanted, self.kinds(first))

    def reads_the_sums(self, call: Product) -> bool:
        trained = [i for i, x in enumerate(self.operands, 1) if _is_trained(x)]
        return 0 in self.read(call, (0, *trained))

    def with_history(self, first: Tensor, results: Sequence[Tensor], tangent: Any = None) -> Any:
        """The results, as a sequence, with this Ending's node in autograd's graph."""
        made = [self, results, tangent]
        if not self.types:
            return [torch_private.apply_at_this_level(_Ending, made, first)]
        sources = [source_of(x) if _is_an_array(x) else None for x in self.operands]
        return torch_private.apply_at_this_level(_Ending, made, first, *sources)


@cache
def _of_activation(activation: str, gate: str | None) -> Ending:
    return Ending(stages.after_product(activation, gate))


def _width(x: Any) -> int:
    return 0 if isinstance(x, NUMBERS) else 1


def _is_an_array(x: Any) -> bool:
    return isinstance(x, (Tensor, Taken))


def _is_trained(x: Any) -> bool:
    return _is_an_array(x) and source_of(x).requires_grad


def _as_type(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x if dtype.is_complex else torch.real(x)).to(dtype)


def _kind(x: Any) -> Kind:
    x = number_like(x.dtype) if isinstance(x, (Tensor, Taken, Product)) else x
    if x is LIVE or isinstance(x, bool):
        return Kind.BOOLEAN
    if isinstance(x, (int, torch.SymInt, Index)):
        return Kind.INTEGER
    return Kind.COMPLEX if isinstance(x, complex) else Kind.REAL


class _Ending(torch.autograd.Function):
    """The node of what follows the sums. A list hides the results from autograd."""

    @staticmethod
    def forward(ctx: Any, made: list[Any], first: Tensor, *sources: Tensor | None) -> Any:
        ending, results, ctx.tangent = made
        if not ending.types:
            # A named activation has no more to keep, and its host time counts most.
            ctx.ending = ending
            save(ctx, (first,), is_flat=True)
            return results[0]
        ctx.set_materialize_grads(False)
        operands, needs = [first, *ending.operands], ctx.needs_input_grad[1:]
        wanted = {i: (x.shape, x.dtype, origin_of(x)) for i, x in enumerate(operands) if needs[i]}
        read, frame = ending.read(first, tuple(wanted)), ending.frame
        ctx.ending = ending._replace(operands=(), frame=frame._replace(offsets=None))
        ctx.kinds, ctx.wide = ending.kinds(first), ending.wide(first.dtype)
        kept = [x if i in read else None for i, x in enumerate(operands)]
        save(ctx, (kept, wanted, frame.offsets), is_flat=False)
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        tangent, ctx.tangent = ctx.tangent, None
        return (tangent,)

    @staticmethod
    @as_configured
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.ending.types:
            return None, *_gradients(ctx, gradients)
        (sums,), derived = saved(ctx), stages.backwards(ctx.ending.stage, (0,), 0, ())
        assert derived is not None
        return None, applied(derived, (*gradients, sums), sums.dtype)


def _gradients(ctx: Any, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    given = {i: x for i, x in enumerate(gradients) if x is not None}
    # That vmap does not look into an operator's lists.
    are_apart = any(map(torch_private.is_vectorized, given.values()))
    found: list[Tensor | None] = [None] * len(ctx.needs_input_grad[1:])
    for some in [{i: x} for i, x in given.items()] if are_apart else filter(None, [given]):
        for place, x in _pulled_back(ctx, some):
            found[place] = x if (earlier := found[place]) is None else earlier + x
    return found


def _pulled_back(ctx: Any, given: dict[int, Tensor]) -> Iterator[tuple[int, Tensor]]:
    """Operands' gradients, from those of the `given` results, each with its place."""
    (first, *others), wanted, offsets = saved(ctx)
    frame = ctx.ending.frame._replace(offsets=offsets)
    operands = [first, *[frame.spread(x, next(iter(given.values()))) for x in others]]
    for i, reduction in enumerate(ctx.ending.reductions):
        if reduction and i in given and reduction.function == "sum":
            given[i] = frame.unreduced(given[i], reduction.axis)
        elif reduction and i in given:
            values = ctx.ending.values(i, operands, ctx.wide).detach()
            given[i] = frame.at_the_maxima(given[i], values, reduction.axis)
    offered = [*given.values(), *operands]
    for place, (shape, dtype, origin) in wanted.items():
        derived = stages.backwards(ctx.ending.stage, tuple(given), place, ctx.kinds)
        if derived is None:
            continue
        # What is still to be summed is not rounded first.
        is_final = origin is None and (not place or shape == offered[0].shape)
        is_final = is_final and torch.promote_types(dtype, torch.float32) == ctx.wide
        whole = offered[0]
        if not derived.is_a_copy:
            whole = applied(derived, offered, dtype if is_final else ctx.wide)
        yield place, _as_type(scattered(frame.collected(whole, shape), origin), dtype)


def _from_the_dispatcher(keys: Any, *arguments: Any) -> Tensor:
    """The Autograd kernel of the elementwise operator."""
    result = below_autograd(elementwise.operator, keys, *arguments)
    if not needs_history(arguments[0], *arguments[1]):
        return result
    stage, operands, dtype = elementwise.given(*arguments)
    tangent = _tangent(stage, operands, dtype) if torch_private.may_have_tangents() else None
    ending = Ending(stage, operands[1:], types=[dtype])
    return ending.with_history(operands[0], [result], tangent)[0]


def _tangent(stage: Stage, operands: list[Any], dtype: torch.dtype) -> Tensor | None:
    """The tangent of a Stage's result, if any operand has one.

    It is computed here, since `jvp` runs with an outer transform's switched off.
    """
    pairs = [forward_ad.unpack_dual(x) if isinstance(x, Tensor) else (x, None) for x in operands]
    given = {i: x for i, (_, x) in enumerate(pairs) if x is not None}
    if not given:
        return None
    first = next(iter(given))
    given[first] = given[first].expand(
        elementwise.shape_of(stage, operands[0], stage.arguments[first])
    )
    kinds = Ending(stage, operands[1:], types=[dtype]).kinds(operands[0])
    derived = stages.forwards(stage, tuple(given), kinds)
    return applied(derived, [*given.values(), *[x for x, _ in pairs]], dtype)


library.impl(elementwise.operator, _from_the_dispatcher, "Autograd", with_keyset=True)
