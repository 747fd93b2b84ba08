"""An everyday row's operands, and the line of PyTorch that gemmgen's call replaces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, relu, silu

import gemmgen
import gemmgen.torch
from benchmarks.fused import FP8_SUMS_ERROR, SLOPE, Fused, swiglu_reference
from benchmarks.peers import Peers
from benchmarks.suite import Row
from benchmarks.workload import Triple, reference

_ALPHA, _BETA, _CAP = 0.125, 0.5, 30
_TF32_ERROR = 2**-9
# torch._grouped_mm needs each group to start on 16 bytes.
_K_IN_A_STEP = 8
_ACTIVATIONS: dict[str, tuple[dict[str, Any], Callable[[Tensor], Tensor]]] = {
    "relu": ({"activation": "relu"}, relu),
    "gelu": ({"activation": "gelu"}, gelu),
    "softcap": (
        {"epilogue": lambda x: np.tanh(x / _CAP) * _CAP},
        lambda x: torch.tanh(x / _CAP) * _CAP,
    ),
}
_GATES: dict[str, Callable[[Tensor], Sequence[Tensor]]] = {
    "halves": lambda x: x.chunk(2, dim=-1),
    "interleaved": lambda x: (x[..., ::2], x[..., 1::2]),
}


@dataclass(kw_only=True)
class Everyday(Fused):
    """`call` is gemmgen's. With `start`, it adds to an output that holds those values."""

    call: partial[Any]
    start: Tensor | None = None

    def gemmgen_call(self) -> partial[Any]:
        return partial(self.call, **self.options)

    def poison_outputs(self) -> None:
        if self.start is None:
            super().poison_outputs()
        else:
            self.parts[0][2].copy_(self.start)


def build(row: Row, device: str) -> Everyday:
    torch.manual_seed(0)
    new = partial(_random, getattr(torch, row.dtype), device)
    if row.mode == "grouped":
        return _grouped(row, new)
    a, b = viewed(row.a, new), viewed(row.b, new)
    if "backward" in row.steps:
        return _trained(row, a, b, new)
    return _quantized(row, a, b) if a.element_size() == 1 else _with_steps(row, a, b, new)


def viewed(text: str, new: Callable[..., Tensor]) -> Tensor:
    """The tensor that a row's `a` or `b` spells. It is Python, so that a report can be pasted."""
    return eval(f"new{text}", {"new": new})


def group_sizes(total: int, groups: int, skew: float = 0) -> list[int]:
    """With a `skew`, a group's share falls as that power of its rank."""
    weights = np.random.default_rng(0).random(groups) + 0.2
    weights /= (1 + np.random.default_rng(2).permutation(groups)) ** skew
    return list(map(int, np.random.default_rng(1).multinomial(total, weights / weights.sum())))


def _random(dtype: torch.dtype, device: str, *shape: int) -> Tensor:
    if dtype == torch.int8:
        return torch.randint(-128, 128, shape, dtype=dtype, device=device)
    drawn = torch.bfloat16 if dtype.itemsize == 1 else dtype
    return torch.randn(shape, dtype=drawn, device=device).to(dtype)


def _reference(row: Row, part: Triple) -> tuple[Tensor, Tensor]:
    """PyTorch lets cuBLAS round the partial sums of halves, each of a typical element's size."""
    halves = 4 * torch.finfo(part[2].dtype).eps / max(part[0].shape[-1], 1) ** 0.5
    return reference(*part, _TF32_ERROR if "tf32" in row.steps else halves)


def _grouped(row: Row, new: Callable[..., Tensor]) -> Everyday:
    shapes = [sizes for count, *sizes in row.problems for _ in range(count)]
    parts = [(new(m, k), new(k, n), new(m, n)) for m, n, k in shapes]
    a, b, d = map(gemmgen.Pointers.of, zip(*parts, strict=True))
    return Everyday(
        row,
        parts,
        call=partial(gemmgen.gemm_grouped, a, b, out=d),
        expected=lambda _, part: _reference(row, part),
        peers={"a loop of @": lambda: [x @ y for x, y, _ in parts]},
    )


def _trained(row: Row, a: Tensor, b: Tensor, new: Callable[..., Tensor]) -> Everyday:
    """The forward and backward pass of a layer whose weight is b: three products."""
    gradient = new(*a.shape[:-1], b.shape[-1])
    leaves = a.detach().requires_grad_(), b.detach().requires_grad_()

    def step(multiply: Callable[..., Tensor]) -> list[Tensor]:
        result = multiply(*leaves)
        return [result.detach(), *torch.autograd.grad(result, leaves, gradient)]

    factors = [(a, b), (gradient, b.T), (a.flatten(0, -2).T, gradient.flatten(0, -2))]
    return Everyday(
        row,
        [(x, y, new(*x.shape[:-1], y.shape[-1])) for x, y in factors],
        call=partial(step, gemmgen.torch.gemm),
        expected=lambda _, part: _reference(row, part),
        peers={"@ and autograd": partial(step, torch.matmul)},
    )


def _quantized(row: Row, a: Tensor, b: Tensor) -> Everyday:
    """int8 stays exact. fp8 has a scale for each row and each column.

    PyTorch has no fast way with a row-major B, so there the peer is gemmgen on B's transpose.
    """
    (m, _), (_, n), is_exact = a.shape, b.shape, a.dtype == torch.int8
    d = a.new_empty((m, n), dtype=torch.int32 if is_exact else torch.bfloat16)
    rows, columns = (torch.rand(x, device=a.device) for x in ((m, 1), (1, n)))

    def expected(number: int, part: Triple) -> tuple[Tensor, Tensor]:
        if is_exact:
            return a.double() @ b.double(), d.new_zeros(())
        return reference(a.double() * rows, b.double() * columns, d, FP8_SUMS_ERROR)

    scaled = partial(torch._scaled_mm, a, b, rows, columns, out_dtype=d.dtype)
    peers: Peers = {"_int_mm": partial(torch._int_mm, a, b)} if is_exact else {"_scaled_mm": scaled}
    options: dict[str, Any] = {} if is_exact else {"scale_a": rows, "scale_b": columns}
    if b.stride(0) != 1:
        transposed = partial(gemmgen.gemm, a, b.T.contiguous().T, out=d, **options)
        peers = {"gemmgen, B transposed": transposed}
    return Everyday(
        row,
        [(a, b, d)],
        call=partial(gemmgen.gemm, a, b, out=d),
        options=options,
        expected=expected,
        peers=peers,
    )


class _Epilogue:
    """A row's steps after the product: as gemmgen's options, in PyTorch, and in float64."""

    def __init__(self, row: Row, shape: Sequence[int], new: Callable[..., Tensor]) -> None:
        steps = row.steps
        self.gate = next((x for x in _GATES if x in steps), None)
        self.d = new(*shape[:-1], shape[-1] // (2 if self.gate else 1))
        self.alpha = _ALPHA if "scaled" in steps else 1
        self.beta = _BETA if "in-place" in steps else 1
        groups = [row.batch] if row.mode == "ragged" else []
        self.bias = new(*groups, shape[-1]) if "bias" in steps else None
        self.c = new(*shape) if {"residual", "in-place"} & {*steps} else None
        self.extra = new(*shape) if "times" in steps else None
        self.activation = next((_ACTIVATIONS[x] for x in steps if x in _ACTIVATIONS), None)

        self.options: dict[str, Any] = {"alpha": self.alpha, "bias": self.bias}
        self.options |= self.activation[0] if self.activation else {}
        if self.gate:
            self.options |= {"activation": "swiglu", "gate": self.gate}
        if self.extra is not None:
            self.options |= {"epilogue": np.multiply, "extras": (self.extra,)}
        if self.c is not None:
            self.options |= {"beta": self.beta}
        if "tf32" in steps:
            self.options |= {"compute": "tf32"}

    def finished(self, x: Tensor) -> Tensor:
        """All that follows the sum of the product, C and the bias."""
        if self.gate:
            gate, up = _GATES[self.gate](x)
            return silu(gate) * up
        x = self.activation[1](x) if self.activation else x
        return x if self.extra is None else x * self.extra

    def expected(self, x: Tensor, bound: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """From the product and its bound. PyTorch rounds after each step."""
        rounding = torch.finfo(self.d.dtype).eps
        x, bound = self.alpha * x, self.alpha * bound
        for factor, term in ((self.beta, self.c), (1, bias)):
            if term is not None:
                x = x + factor * term
                bound = bound + rounding * (x.abs() + term.abs())
        if self.gate:
            return swiglu_reference(_GATES[self.gate](x), _GATES[self.gate](bound), self.d.dtype)
        result = self.finished(x)
        if result is x:
            return x, bound
        slope = SLOPE if self.extra is None else self.extra.abs()
        least = rounding * torch.finfo(self.d.dtype).tiny
        return result, slope * (bound + 2 * rounding * x.abs()) + _CAP * least


def _with_steps(row: Row, a: Tensor, b: Tensor, new: Callable[..., Tensor]) -> Everyday:
    if row.mode == "ragged":
        return _ragged(row, a, b, new)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    epilogue = _Epilogue(row, (*batch, a.shape[-2], b.shape[-1]), new)
    d, is_in_place = epilogue.d, "in-place" in row.steps
    name, summed = _summed(a, b, epilogue, is_in_place)

    def peer() -> Tensor:
        torch.backends.cuda.matmul.allow_tf32 = "tf32" in row.steps
        try:
            return epilogue.finished(summed())
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False

    return Everyday(
        row,
        [(a, b, d)],
        call=partial(gemmgen.gemm, a, b, d if is_in_place else epilogue.c, out=d),
        start=epilogue.c if is_in_place else None,
        options=epilogue.options,
        expected=lambda _, part: epilogue.expected(*_reference(row, part), epilogue.bias),
        peers={name: peer},
    )


def _summed(
    a: Tensor, b: Tensor, epilogue: _Epilogue, is_in_place: bool
) -> tuple[str, Callable[[], Tensor]]:
    """The product with its one term, by a single operator where PyTorch has one."""
    c, d, bias, beta = epilogue.c, epilogue.d, epilogue.bias, epilogue.beta
    if bias is not None and b.ndim == 2:
        return "linear", partial(linear, a, b.T, bias)
    if c is not None and a.ndim == b.ndim <= 3 and a.shape[:-2] == b.shape[:-2]:
        name = ("addmm" if a.ndim == 2 else "baddbmm") + "_" * is_in_place
        return name, partial(getattr(d if is_in_place else c, name), a, b, beta=beta)
    if is_in_place:
        return "@", lambda: torch.add(a @ b, d, alpha=beta, out=d)
    if (term := bias if c is None else c) is not None:
        return "@", lambda: a @ b + term
    return "@", lambda: a @ b if epilogue.alpha == 1 else a @ b * epilogue.alpha


def _ragged(row: Row, a: Tensor, b: Tensor, new: Callable[..., Tensor]) -> Everyday:
    if row.split == "m":
        sizes = group_sizes(len(a), row.batch, row.skew)
        epilogue = _Epilogue(row, (len(a), b.shape[-1]), new)
        pieces = a.split(sizes), b.unbind(), epilogue.d.split(sizes)
    else:
        sizes = [_K_IN_A_STEP * x for x in group_sizes(len(b) // _K_IN_A_STEP, row.batch, row.skew)]
        epilogue = _Epilogue(row, (row.batch, len(a), b.shape[-1]), new)
        pieces = a.split(sizes, dim=1), b.split(sizes), epilogue.d.unbind()
    offsets = torch.tensor(np.cumsum(sizes), dtype=torch.int32, device=a.device)
    groups, bias = torch.repeat_interleave(offsets.new_tensor(sizes)), epilogue.bias

    def peer() -> Tensor:
        x = torch._grouped_mm(a, b, offs=offsets)
        return epilogue.finished(x if bias is None else x + bias[groups])

    def expected(number: int, part: Triple) -> tuple[Tensor, Tensor]:
        return epilogue.expected(*_reference(row, part), None if bias is None else bias[number])

    return Everyday(
        row,
        list(zip(*pieces, strict=True)),
        (a, b, epilogue.d),
        offsets,
        call=partial(gemmgen.gemm_ragged, a, b, offsets, out=epilogue.d),
        options=epilogue.options,
        expected=expected,
        peers={"_grouped_mm": peer},
    )
