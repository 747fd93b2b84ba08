"""The public functions: they check their arguments, and put operands in the primitive's form."""

from numbers import Complex
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gemmgen.arrays.array import parse_dtype
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.jax.fused import fused
from gemmgen.jax.product import Product, result_of
from gemmgen.model.errors import ArgumentError, ArgumentTypeError


def gemm(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    gate: str | None = None,
    alpha: complex = 1,
    out_dtype: Any = None,
) -> Array:
    """Compute `activation(alpha * (a @ b) + bias)`, as `gemmgen.gemm` does.

    Args:
        a: The left factor. Ranks and batches broadcast as in `jax.numpy.matmul`.
        b: The right factor, of the same type, or real and complex of one precision.
        bias: It broadcasts against the product.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid", "swiglu" or "geglu".
        gate: How the last two pair the columns: "halves" or "interleaved".
        alpha: A Python number.
        out_dtype: The result's type.

    Example:
        >>> import jax, jax.numpy as jnp, gemmgen.jax
        >>> x, w = jnp.ones((2, 3)), jnp.ones((3, 4))
        >>> jax.grad(lambda x: gemmgen.jax.gemm(x, w, activation="relu").sum())(x)[0].tolist()
        [4.0, 4.0, 4.0]
    """
    operands = _arrays(a=a, b=b, bias=bias)
    product = _checked(False, operands, alpha, activation, gate, out_dtype, None)
    return _strided(product, *operands)


def ragged_dot(
    lhs: Any,
    rhs: Any,
    group_sizes: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    group_offset: None = None,
    out_sharding: None = None,
    *,
    bias: Any = None,
    activation: str | None = None,
    gate: str | None = None,
    alpha: complex = 1,
    out_dtype: Any = None,
) -> Array:
    """Multiply each group of rows by its own matrix, as `jax.lax.ragged_dot` does.

    Args:
        lhs: `(M, k)`.
        rhs: `(G, k, n)`.
        group_sizes: `(G,)` integers. Rows past their sum give zeros.
        precision: A `jax.lax.Precision`, or its name. All but the highest let float32 use TF32.
        preferred_element_type: The same as `out_dtype`.
        group_offset: Only None.
        out_sharding: Only None.
        bias: `(n,)` or `(G, n)`.
        activation: As for `gemm`.
        gate: Likewise.
        alpha: Likewise.
        out_dtype: Likewise.

    Example:
        >>> import jax.numpy as jnp, gemmgen.jax
        >>> experts = jnp.stack([jnp.full((2, 3), x) for x in (1.0, 5.0)])
        >>> gemmgen.jax.ragged_dot(jnp.ones((4, 2)), experts, jnp.array([1, 2]))[:, 0].tolist()
        [2.0, 10.0, 10.0, 0.0]
    """
    for name, given in (("group_offset", group_offset), ("out_sharding", out_sharding)):
        if given is not None:
            raise ArgumentError(f"{name} is given; it must be None")
    if preferred_element_type is not None and out_dtype is not None:
        raise ArgumentError("preferred_element_type and out_dtype are both given; give one")
    a, b, sizes, *rest = _arrays(lhs=lhs, rhs=rhs, group_sizes=group_sizes, bias=bias)
    if (a.ndim, b.ndim, sizes.shape) != (2, 3, b.shape[:1]):
        raise ArgumentError(
            f"lhs, rhs and group_sizes have shapes {a.shape}, {b.shape} and {sizes.shape};"
            " they must be (M, k), (G, k, n) and (G,)"
        )
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise ArgumentTypeError(f"group_sizes has type {sizes.dtype}; it must hold integers")
    out_dtype = preferred_element_type if out_dtype is None else out_dtype
    operands = [a, b, jax.ShapeDtypeStruct(sizes.shape, jnp.int32), *rest]
    product = _checked(True, operands, alpha, activation, gate, out_dtype, precision)
    return _ragged(product, a, b, sizes, *rest)


def _arrays(**given: Any) -> list[Array]:
    for name, x in given.items():
        if not (hasattr(x, "shape") and hasattr(x, "dtype")) and (name, x) != ("bias", None):
            raise ArgumentTypeError(f"{name} is a {type(x).__name__}; it must be an array")
    return [jnp.asarray(x) for x in given.values() if x is not None]


def _checked(
    is_ragged: bool,
    operands: list[Any],
    alpha: Any,
    activation: Any,
    gate: Any,
    out_dtype: Any,
    precision: Any,
) -> Product:
    if not isinstance(alpha, Complex):
        raise ArgumentTypeError(f"alpha is a {type(alpha).__name__}; it must be a Python number")
    for name, given in (("activation", activation), ("gate", gate)):
        if not isinstance(given, str | None):
            raise ArgumentTypeError(f"{name} is {given!r}; it must be a name")
    dtype = None if out_dtype is None else NUMPY_DTYPES[parse_dtype("out_dtype", out_dtype)]
    options = activation, gate, dtype, _allows_tf32(precision)
    product = Product(is_ragged, alpha, repr(alpha), *options)  # type: ignore[arg-type]
    return product._replace(
        out_dtype=result_of(product, *((x.shape, x.dtype) for x in operands))[1]
    )


def _allows_tf32(precision: Any) -> bool:
    """Whether float32 may be rounded to TF32, which JAX's own products do unless asked not to."""
    asked = jax.config.jax_default_matmul_precision if precision is None else precision
    try:
        levels = [jax.lax.Precision(x) for x in (asked if isinstance(asked, tuple) else [asked])]
    except ValueError:
        raise ArgumentError(f"precision is {asked!r}; it must be a jax.lax.Precision") from None
    return jax.lax.Precision.HIGHEST not in levels


def _in_one_rank(product: Product, a: Array, b: Array, *biases: Array) -> Array:
    missing = [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1]
    a, b = jnp.atleast_2d(a), b[:, None] if b.ndim == 1 else b
    rank = max(a.ndim, b.ndim)
    shown = (jnp.expand_dims(_padded(x, rank - len(missing)), missing) for x in biases)
    return fused(product, _padded(a, rank), _padded(b, rank), *shown).squeeze(missing)


def _padded(x: Array, rank: int) -> Array:
    return jnp.expand_dims(x, tuple(range(rank - x.ndim)))


def _with_offsets(product: Product, a: Array, b: Array, sizes: Array, *biases: Array) -> Array:
    """The ragged product, for groups given by their sizes. No group runs past the last row."""
    most = min(len(a), jnp.iinfo(sizes.dtype).max)
    ends = jnp.cumsum(jnp.clip(sizes, 0, most).astype(jnp.int32))
    return fused(product, a, b, jax.lax.cummax(jnp.clip(ends, 0, len(a))), *biases)


_strided, _ragged = (jax.jit(x, static_argnums=0) for x in (_in_one_rank, _with_offsets))
