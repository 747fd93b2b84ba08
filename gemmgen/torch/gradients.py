"""The gradients of a product, which are made of the same operators."""

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmgen.calls.options import SUBSCRIPTS
from gemmgen.model.spec import Compute
from gemmgen.model.subscripts import terms_of
from gemmgen.torch import operators
from gemmgen.torch.frames import Frame, groups_of
from gemmgen.torch.packing import NUMBERS, tensors_in
from gemmgen.torch.picking import (
    gather,
    gathered,
    is_quantized,
    origin_of,
    scattered,
    source_of,
    with_source,
)
from gemmgen.torch.product import Product
from gemmgen.torch.registry import direct_way, may_record
from gemmgen.torch.warm.routines import Routine

Multiply = Callable[[Product], Any]
OfFactors = tuple[Tensor | None, Tensor | None]
"""A's gradient and B's, each None unless it is needed."""

_direct = Routine()


def others_of(call: Product) -> dict[str, Any]:
    """What the backward pass needs of a call's further options."""
    c = call.option("c")
    return {
        "multipliers": [call.alpha, call.option("scale_a"), call.option("scale_b")],
        "beta": call.option("beta"),
        "c": None if c is None else tuple(c.shape),
        "origins": [origin_of(x) for x in (call.a, call.b, call.bias, c)],
        **{name: call.option(name) for name in ("max_workspace", "segments", SUBSCRIPTS)},
    }


class Outline(NamedTuple):
    """What the backward pass knows of a Product without keeping its tensors."""

    a: tuple[Any, ...]
    b: tuple[Any, ...]
    bias: tuple[tuple[Any, ...], torch.dtype] | None
    alpha: Any
    is_a_transposed: bool
    is_b_transposed: bool
    dtype: torch.dtype
    compute: Compute
    real_factor: str
    """The name of the factor that is real beside a complex one, if any."""

    @staticmethod
    def of(call: Product) -> "Outline":
        a, b, _, bias, _, _, alpha, _, compute, more = call
        dtype = call.dtype
        return Outline(
            a.shape,
            b.shape,
            None if bias is None else (bias.shape, bias.dtype),
            alpha if more is None else None,
            _is_transposed(a if more is None else source_of(a)),
            _is_transposed(b if more is None else source_of(b)),
            dtype,
            compute,
            "ab"[a.dtype.is_complex] if dtype.is_complex and a.dtype != b.dtype else "",
        )

    def gradients(
        self,
        gradient: Tensor,
        needs: Sequence[bool],
        a: Any,
        b: Any,
        offsets: Tensor | None,
        others: dict[str, Any] | None = None,
    ) -> Sequence[Tensor | None]:
        """The gradients of the factors and the bias, and with `others` that of C."""
        if others is None:
            given = gradient, a, b, offsets
            key = torch.is_grad_enabled(), needs, repr(self.alpha), self[_LAYOUTS_AND_TYPES]
            of_factors = _direct.replayed(key, given, self[:2]) or self._learned(key, needs, given)
            return *of_factors, self._of_bias(gradient, offsets) if needs[2] else None
        frame = Frame.of(gradient.shape, self.a, self.b, offsets)
        frame = Frame.of_a_contraction(gradient.shape) if others[SUBSCRIPTS] else frame
        found: list[Any] = [None] * len(needs)
        if needs[0] or needs[1]:
            scaled, alpha = _scaled(gradient, others["multipliers"], frame)
            limit = others["max_workspace"]
            more = {} if limit is None else {"max_workspace": limit}
            more |= {SUBSCRIPTS: others[SUBSCRIPTS]} if others[SUBSCRIPTS] else {}
            if (ends := others["segments"]) is not None:
                (members,) = torch.broadcast_shapes(self.a[:-2], self.b[:-2])
                scaled = gather(scaled, groups_of(ends, members))
            given = scaled, a, b, offsets
            multiply = operators.computed if _is_direct(tensors_in(given)) else Product.dispatch
            found[:2] = self._of_factors(multiply, needs, *given, alpha, more)
        if needs[2]:
            found[2] = self._of_bias(gradient, offsets)
        if needs[3]:
            found[3] = _of_c(gradient, others["beta"], frame).sum_to_size(others["c"])
        pairs = zip(found, others["origins"], strict=True)
        return [None if x is None else scattered(x, origin) for x, origin in pairs]

    def _learned(
        self, key: Hashable, needs: Sequence[bool], given: tuple[Tensor, Any, Any, Any]
    ) -> OfFactors:
        """The gradients of plain factors. If nothing watches, the next such call is replayed."""
        if not _is_direct(given):
            return self._of_factors(Product.dispatch, needs, *given, self.alpha, None)

        def of_factors(*arguments: Any) -> OfFactors:
            gradient, a, b, offsets, a_shape, b_shape = arguments
            return self._replace(a=a_shape, b=b_shape)._of_factors(
                operators.computed, needs, gradient, a, b, offsets, self.alpha, None
            )

        found = of_factors(*given, *self[:2])
        _direct.learn(of_factors, key, given, self[:2])
        return found

    def _of_factors(
        self,
        multiply: Multiply,
        needs: Sequence[bool],
        gradient: Tensor,
        a: Any,
        b: Any,
        offsets: Tensor | None,
        alpha: Any,
        more: dict[str, Any] | None,
    ) -> OfFactors:
        compute = self.compute
        if gradient.dtype != self.dtype:
            if self.dtype == torch.float16:
                # The gradient may not fit. TF32 has float16's digits and float32's range.
                a, b = (_widened(x, gradient.dtype) for x in (a, b))
                compute = "tf32"
            else:
                gradient = gradient.to(self.dtype)
        if self.dtype.is_complex:
            a, b = (x if x is None else with_source(x, source_of(x).conj()) for x in (a, b))
            alpha = alpha.conjugate() if isinstance(alpha, complex) else alpha
        options = offsets, None, None, None, alpha, None, compute, more
        of_each = self._of_a_contraction if more and SUBSCRIPTS in more else self._of_matrices
        of_a, of_b = of_each(multiply, needs, Product(a, b, *options), gradient)
        if self.real_factor == "a" and of_a is not None:
            return torch.real(of_a), of_b
        return of_a, torch.real(of_b) if self.real_factor == "b" and of_b is not None else of_b

    def _of_a_contraction(
        self, multiply: Multiply, needs: Sequence[bool], call: Product, gradient: Tensor
    ) -> OfFactors:
        """The gradients of a contraction's factors.

        Each is a contraction too, which lacks the labels that only its own factor has.
        """
        (a, b), output = terms_of(call.option(SUBSCRIPTS))

        def of(own: str, shape: tuple[Any, ...], other: str, factor: Tensor) -> Tensor:
            kept = [
                x for x, size in zip(own, shape, strict=True) if x in output + other and size != 1
            ]
            subscripts = f"{output},{other}->{''.join(kept)}"
            found = multiply(call.changed(a=gradient, b=factor, **{SUBSCRIPTS: subscripts}))
            whole = found[(..., *[slice(None) if x in kept else None for x in own])]
            return self._like(shape, whole.expand(shape))

        of_a = of(a, self.a, b, call.b) if needs[0] else None
        return of_a, of(b, self.b, a, call.a) if needs[1] else None

    def _of_matrices(
        self, multiply: Multiply, needs: Sequence[bool], call: Product, gradient: Tensor
    ) -> OfFactors:
        a, b, offsets = call[:3]
        # A vector is a matrix of one row or column.
        if len(self.b) == 1:
            gradient, b = gradient[..., None], None if b is None else gathered(b)[:, None]
        if len(self.a) == 1:
            gradient, a = gradient[..., None, :], None if a is None else gathered(a)[None]
        options, batch = call[2:], gradient.shape[:-2]

        # A gradient comes in its factor's layout, so that autograd need not copy it.
        of_a = of_b = None
        if needs[0]:
            x, y = gradient, b.mT
            is_shared = offsets is None and self.a[:-2] != batch
            if is_shared and not is_quantized(b):
                x, y = _with_batch_in_rows(x.mT, gathered(y), batch, self.a[:-2])
                x = x.mT
            if is_shared and is_quantized(b):
                of_a = self._summed(self.a, multiply, Product(x, y, *options))
            elif self.is_a_transposed:
                of_a = self._like(self.a, multiply(Product(y.mT, x.mT, *options)).mT)
            else:
                of_a = self._like(self.a, multiply(Product(x, y, *options)))
        if needs[1]:
            x, y = a, gradient
            is_shared = offsets is None and self.b[:-2] != batch
            if is_shared and not is_quantized(a):
                x, y = _with_batch_in_rows(gathered(x), y, batch, self.b[:-2])
            if is_shared and is_quantized(a):
                of_b = self._summed(self.b, multiply, Product(x.mT, y, *options))
            elif self.is_b_transposed:
                of_b = self._like(self.b, multiply(Product(y.mT, x, *options)).mT)
            else:
                of_b = self._like(self.b, multiply(Product(x.mT, y, *options)))
        return of_a, of_b

    def _summed(self, shape: tuple[Any, ...], multiply: Multiply, call: Product) -> Tensor:
        """The gradient of a factor that a batch shares, as the sum of a product for each matrix.

        The other factor is quantized, so its batch cannot join its rows.
        """
        each = multiply(call._replace(out_dtype=torch.float32))
        return self._like(shape, each.sum_to_size(shape if len(shape) > 1 else each.shape[-2:]))

    def _like(self, shape: tuple[Any, ...], found: Tensor) -> Tensor:
        found = found if found.dim() == len(shape) else found.reshape(shape)
        return found if found.dtype == self.dtype else found.to(self.dtype)

    def _of_bias(self, gradient: Tensor, offsets: Tensor | None) -> Tensor:
        assert self.bias is not None
        shape, dtype = self.bias
        if offsets is not None:
            gradient = _by_group(gradient, offsets, len(self.a) == 3, len(shape) == 2)
        summed = gradient.to(torch.promote_types(gradient.dtype, dtype)).sum_to_size(shape)
        return (summed if dtype.is_complex else summed.real).to(dtype)


_LAYOUTS_AND_TYPES = slice(Outline._fields.index("is_a_transposed"), None)


def _is_direct(tensors: Sequence[Tensor | None]) -> bool:
    return not may_record() and bool(direct_way(tensors))


def _scaled(gradient: Tensor, multipliers: Sequence[Any], frame: Frame) -> tuple[Tensor, Any]:
    """The gradient times those multipliers that are arrays, and the product of the others."""
    number: Any = 1
    wide = torch.promote_types(gradient.dtype, torch.float32)
    for x in multipliers:
        if isinstance(x, NUMBERS):
            number = number * x
        elif x is not None:
            values = frame.as_extra(x).to(wide).conj()
            gradient = gradient.to(wide) * frame.spread(values, gradient)
    return gradient, number


def _of_c(gradient: Tensor, beta: Any, frame: Frame) -> Tensor:
    """C's gradient, before it is summed to C's shape. Past the last offset, the result is C."""
    if beta is None:
        return gradient
    scaled, number = _scaled(gradient, [beta], frame)
    scaled = scaled * (number.conjugate() if isinstance(number, complex) else number)
    return torch.where(frame.is_live(), scaled, gradient) if frame.split else scaled


def _widened(factor: Any, dtype: torch.dtype) -> Any:
    """A plain factor in that type. A quantized one stays, since it follows the other's type."""
    is_plain = factor is not None and not is_quantized(factor)
    return with_source(factor, source_of(factor).to(dtype)) if is_plain else factor


def _is_transposed(x: Tensor) -> bool:
    strides = x.stride()
    return bool(len(strides) > 1 and strides[-2] == 1 and strides[-1] != 1)


def _with_batch_in_rows(
    x: Tensor, y: Tensor, batch: torch.Size, own: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    """`x` and `y`, with the axes along which the batch `own` was broadcast among their rows.

    Those axes so join the sum, which runs along rows.
    """
    if not own:
        # Not flatten, for which a vectorized jacobian has no rule.
        rows = prod(x.shape[:-1])
        return x.reshape(rows, x.shape[-1]), y.reshape(rows, y.shape[-1])
    padded = (1,) * (len(batch) - len(own)) + tuple(own)
    summed = [i for i, (size, full) in enumerate(zip(padded, batch, strict=True)) if size != full]
    return (
        (_joined_to_rows(x, batch, summed), _joined_to_rows(y, batch, summed)) if summed else (x, y)
    )


def _joined_to_rows(factor: Tensor, batch: torch.Size, summed: list[int]) -> Tensor:
    """The factor, with the `summed` batch axes among its rows."""
    first = len(batch) - len(summed)
    kept = [i for i in range(len(batch)) if i not in summed]
    whole = factor.expand(*batch, -1, -1).permute(*kept, *summed, len(batch), len(batch) + 1)
    return whole.reshape(*whole.shape[:first], prod(whole.shape[first:-1]), whole.shape[-1])


def _by_group(gradient: Tensor, offsets: Tensor, cuts_columns: bool, has_rows: bool) -> Tensor:
    """Each group's sum of rows, with nothing from past the last offset."""
    wide = torch.promote_types(gradient.dtype, torch.float32)
    if gradient.dim() == 3:
        return gradient.sum(1, dtype=wide)
    groups, rows = offsets.shape[0], gradient.shape[0]
    chooser = gradient.new_ones(()).expand(1, rows)
    if cuts_columns and has_rows:
        # Each group adds its rows into its own row of the bias.
        numbers = offsets.new_ones(groups).cumsum(0)
        chooser = (numbers[:, None] == numbers).to(gradient.dtype)[..., None].expand(-1, -1, rows)
    elif cuts_columns:
        chooser = chooser.expand(groups, 1, rows)
    sums = Product(chooser, gradient, offsets, out_dtype=wide).dispatch()
    return sums if cuts_columns else sums[:, 0]
