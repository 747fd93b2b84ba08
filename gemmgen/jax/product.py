"""One call, as the static part of a JAX program holds it, and its run on XLA's buffers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gemmgen import api
from gemmgen.arrays.dlpack import Export
from gemmgen.arrays.numpy_library import NUMPY_DTYPES
from gemmgen.arrays.placeholder import Placeholder, outline, swapped
from gemmgen.calls.bind import bind

Outline = tuple[tuple[int, ...], np.dtype]


class Product(NamedTuple):
    """The options of one call.

    Its operands are A and B, the offsets if it `is_ragged`, and any bias. XLA's buffers are
    row-major, so a factor that is `transposed` is read through a view.
    """

    is_ragged: bool
    alpha: complex = 1
    alpha_text: str = "1"
    """JAX finds compiled code by equality, to which 0.0 is -0.0, and 1 is 1+0j."""
    activation: str | None = None
    gate: str | None = None
    out_dtype: np.dtype | None = None
    allows_tf32: bool = False
    transposed: tuple[bool, bool] = False, False

    def arguments(self, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arrays and the options of the plain call."""
        count = 2 + self.is_ragged
        arrays = list(operands[:count])
        for side in (x for x in range(2) if self.transposed[x]):
            rank = len(outline(arrays[side])[0])
            arrays[side] = swapped(arrays[side], rank - 2, rank - 1)
        options: dict[str, Any] = {"alpha": self.alpha}
        options |= {"activation": self.activation, "gate": self.gate}
        options["bias"] = next(iter(operands[count:]), None)
        if self.allows_tf32 and outline(arrays[0])[1] in ("float32", "complex64"):
            options["compute"] = "tf32"
        return arrays, options

    def run(self, context: Any, result: Any, *buffers: Any) -> None:
        out, *operands = (Export("a buffer", x) for x in (result, *buffers))
        arrays, options = self.arguments(operands)
        if out.device.is_card:
            options["stream"] = context.stream
        (api.gemm_ragged if self.is_ragged else api.gemm)(*arrays, out=out, **options)


@lru_cache(maxsize=1024)
def result_of(product: Product, *outlines: Outline) -> Outline:
    """The result's shape and type. It raises what the call would, while JAX traces it."""
    arrays, options = product.arguments([Placeholder(*x) for x in outlines])
    named = dict(zip(("a", "b", "offsets"), arrays, strict=False))
    options["out_dtype"] = product.out_dtype
    call = bind("ragged" if product.is_ragged else "strided", named, options, dry=True)
    shape, dtype = outline(call.result)
    return shape, NUMPY_DTYPES[dtype]
