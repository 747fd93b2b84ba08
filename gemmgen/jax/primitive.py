"""A Product as a primitive of JAX. With no bias or activation it is bilinear, so its transposes are
Products too, and JAX derives every order of both modes from those."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gemmgen.jax.product import Product, result_of

_primitive = Primitive("gemmgen")


def multiply(product: Product, *operands: Array) -> Array:
    """Binds the primitive. Unless it is ragged, all operands have one rank, of 2 or more."""
    # Under shard_map, what is the same on every device must be cast, for its gradient to be summed.
    axes = [_varying_axes(x) for x in operands]
    cast = (
        jax.lax.pcast(x, tuple(missing), to="varying")
        if (missing := set().union(*axes) - own)
        else x
        for x, own in zip(operands, axes, strict=True)
    )
    return _primitive.bind(*cast, product=product)


def _varying_axes(x: Array) -> frozenset[Any]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def _abstract(*operands: Any, product: Product) -> Any:
    shape, dtype = result_of(product, *((x.shape, x.dtype) for x in operands))
    sharding = operands[0].sharding.update(spec=jax.P())
    return operands[0].update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)


def _called(*operands: Array, product: Product) -> Array:
    result = jax.ShapeDtypeStruct(*result_of(product, *((x.shape, x.dtype) for x in operands)))
    return buffer_callback(product.run, result)(*operands)


def _with_tangent(
    operands: Sequence[Array], tangents: Sequence[Any], *, product: Product
) -> tuple[Array, Any]:
    result = multiply(product, *operands)
    terms = [
        multiply(product, *operands[:side], x, *operands[side + 1 :])
        for side, x in enumerate(tangents[:2])
        if type(x) is not ad.Zero
    ]
    zero = ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, reduce(jnp.add, terms) if terms else zero


def _transposed(cotangent: Any, *operands: Any, product: Product) -> list[Array | None]:
    found: list[Array | None] = [None] * len(operands)
    if type(cotangent) is not ad.Zero:
        side = int(ad.is_undefined_primal(operands[1]))
        dtype, gradient = operands[side].aval.dtype, _gradient(product, side, cotangent, operands)
        found[side] = (gradient if dtype.kind == "c" else gradient.real).astype(dtype)
    return found


def _gradient(product: Product, side: int, cotangent: Array, operands: Sequence[Any]) -> Array:
    """The gradient of the factor on that `side`.

    A's is D times B's transpose, and B's is A's transpose times D, whatever offsets cut.
    """
    own, other = operands[side].aval, operands[1 - side]
    dtype = _backward_type(own.dtype, cotangent.dtype)
    other = other if dtype.kind == "c" else other.astype(dtype)
    pair = [(cotangent.astype(dtype), False), (other, not product.transposed[1 - side])]
    pair = pair[::-1] if side else pair
    if product.transposed[side]:
        pair = [(x, not is_transposed) for x, is_transposed in reversed(pair)]
    (a, turns_a), (b, turns_b) = pair
    backward = product._replace(out_dtype=dtype, transposed=(turns_a, turns_b))
    if product.is_ragged:
        return multiply(backward, a, b, operands[2])
    if turns_a and not turns_b and prod(own.shape[:-2]) == 1:
        # The batch of a shared weight is more k, so that no gradient is made for each problem.
        a, b = (jax.lax.collapse(x, 0, x.ndim - 1) for x in (a, b))
        return multiply(backward, a, b).reshape(own.shape)
    each = multiply(backward, a, b)
    shared = [i for i, size in enumerate(own.shape) if size != each.shape[i]]
    return each.sum(shared, keepdims=True) if shared else each


def _backward_type(factor: Any, cotangent: Any) -> Any:
    """The type in which a factor's gradient is multiplied.

    float16 lacks the range of a float32 gradient. bfloat16 has it, and holds any fp8.
    """
    if cotangent.kind == "c" or (factor == jnp.float16 and cotangent == jnp.float32):
        return cotangent
    return jnp.dtype(jnp.bfloat16) if factor.itemsize == 1 else factor


def _mapped(
    operands: Sequence[Array], axes: Sequence[int | None], *, product: Product
) -> tuple[Array, int]:
    fronted = [
        x if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    if not product.is_ragged:
        batched = (x[None] if axis is None else x for x, axis in zip(fronted, axes, strict=True))
        return multiply(product, *batched), 0

    def one(entries: dict[int, Array]) -> Array:
        return multiply(product, *(entries.get(i, x) for i, x in enumerate(fronted)))

    return jax.lax.map(one, {i: x for i, x in enumerate(fronted) if axes[i] is not None}), 0


_primitive.def_impl(_called)
_primitive.def_abstract_eval(_abstract)
mlir.register_lowering(_primitive, mlir.lower_fun(_called, multiple_results=False))
ad.primitive_jvps[_primitive] = _with_tangent
ad.primitive_transposes[_primitive] = _transposed
batching.primitive_batchers[_primitive] = _mapped
