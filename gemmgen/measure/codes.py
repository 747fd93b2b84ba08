"""Random codes, zero points and scales for a quantized scratch operand."""

from typing import NamedTuple

import numpy as np

from gemmgen.model.dtypes import NIBBLES, DType

_MIDDLE_BYTE, _NARROW_REACH = 128, 8


class Coding(NamedTuple):
    """Draws the parts of one quantized operand.

    If it `is_narrow`, its values have so few bits that sums of them are exact.
    """

    random: np.random.Generator
    element: DType
    is_narrow: bool

    def scales(self, dtype: DType, count: int) -> np.ndarray:
        """Scales that leave no value above 32, so that sums stay within float16."""
        is_a_power = self.is_narrow or dtype == DType.E8M0
        draw = (
            self.random.integers(-2, 2, count) if is_a_power else self.random.uniform(-2, 1, count)
        )
        is_wide = self.element == DType.UINT8 and not self.is_narrow
        return np.asarray(2.0 ** (draw - 4 * is_wide), np.float32)

    def codes(self, count: int, zero: int | None) -> np.ndarray:
        """The bytes of unsigned or 4-bit elements. `zero` is the zero point, if all share one."""
        if self.element in NIBBLES:
            return self.random.integers(0, 256, count, np.uint8)
        return self.zeros(count, _MIDDLE_BYTE if zero is None else zero)

    def zeros(self, count: int, middle: int = _MIDDLE_BYTE) -> np.ndarray:
        if self.element in NIBBLES or not self.is_narrow:
            return self.random.integers(0, 2**self.element.bits, count, np.uint8)
        near = middle + self.random.integers(-_NARROW_REACH, _NARROW_REACH + 1, count)
        return near.clip(0, 255).astype(np.uint8)
