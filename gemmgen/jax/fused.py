"""A Product with its bias and activation: one kernel, or where JAX differentiates it, two steps."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from gemmgen.jax.primitive import multiply
from gemmgen.jax.product import Product
from gemmgen.tracing.activations import GATED

_GELU = partial(jax.nn.gelu, approximate=False)
_ACTIVATIONS: dict[str | None, Callable[[Array], Array]] = {
    None: jnp.asarray,
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "gelu": _GELU,
    "gelu_tanh": jax.nn.gelu,
    "swiglu": jax.nn.silu,
    "geglu": _GELU,
}


def fused(product: Product, *operands: Array) -> Array:
    """The product's result, with a rule for its derivatives. It must name its `out_dtype`."""
    if not product.activation and len(operands) == 2 + product.is_ragged:
        return multiply(product, *operands)
    whole = jax.custom_jvp(partial(multiply, product))

    def with_tangent(primals: Sequence[Array], tangents: Sequence[Array]) -> object:
        # A frozen operand must cost no product.
        moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}

        def of_those(given: dict[int, Array]) -> Array:
            return _in_steps(product, *(given.get(i, x) for i, x in enumerate(primals)))

        return jax.jvp(of_those, [{i: primals[i] for i in moving}], [moving])

    whole.defjvp(with_tangent, symbolic_zeros=True)
    return whole(*operands)


def _in_steps(product: Product, *operands: Array) -> Array:
    count, dtype = 2 + product.is_ragged, jnp.dtype(product.out_dtype)
    bare = product._replace(activation=None, gate=None, out_dtype=_kept_type(operands[0], dtype))
    x = multiply(bare, *operands[:count])
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    if product.is_ragged:
        groups = jnp.searchsorted(operands[2], jnp.arange(len(x)), side="right")
    for bias in operands[count:]:
        if product.is_ragged and bias.ndim == 2:
            bias = jnp.pad(bias.astype(x.dtype), ((0, 1), (0, 0)))[groups]
        x += bias.astype(x.dtype)
    activate = _ACTIVATIONS[product.activation]
    if product.activation in GATED:
        halves = (
            (x[..., ::2], x[..., 1::2]) if product.gate == "interleaved" else jnp.split(x, 2, -1)
        )
        x = activate(halves[0]) * halves[1]
    else:
        x = activate(x)
    if product.is_ragged:
        x = jnp.where(groups[:, None] < len(operands[2]), x, 0)
    return x.astype(dtype)


def _kept_type(factor: Array, result: jnp.dtype) -> jnp.dtype:
    """The type of the product before its bias and activation.

    It is never float16, which may overflow where those would bring the value back into range.
    """
    if result.kind == "c" or factor.dtype == result == jnp.bfloat16:
        return result
    return factor.dtype if factor.dtype.itemsize >= 4 else jnp.dtype(jnp.float32)
