"""The rows of suite.toml and everyday.toml."""

from pathlib import Path
from typing import Literal

import msgspec

Step = Literal[
    "tf32",  # The factors may be rounded to TF32.
    "scaled",  # An alpha.
    "bias",
    "residual",  # C is added.
    "in-place",  # Half of the output's old value is added.
    "relu",
    "gelu",
    "softcap",  # A scaled tanh, as an epilogue.
    "times",  # An epilogue multiplies by a whole matrix.
    "halves",  # swiglu, with this gate.
    "interleaved",
    "backward",  # The gradients of both factors are taken too.
]

Format = Literal["block-fp8", "mxfp4", "int4"]


class Row(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    family: str
    name: str
    dtype: str
    mode: Literal["strided", "array", "grouped", "ragged"] = "strided"
    batch: int = 0
    m: int = 0
    n: int = 0
    k: int = 0
    layout: Literal["NN", "NT", "TN", "TT"] = "NN"
    split: Literal["m", "k"] = "m"
    sizes: tuple[int, int, int] | None = None
    pitches: tuple[int, ...] | None = None
    batch_last: bool = False
    sizes_on_device: bool = False
    fused: Literal["", "gelu", "swiglu", "fp8"] = ""
    quantized: Format | None = None
    top: int = 1
    a: str = ""
    b: str = ""
    problems: tuple[tuple[int, int, int, int], ...] = ()
    skew: float = 0.0
    steps: tuple[Step, ...] = ()

    @property
    def is_everyday(self) -> bool:
        return bool(self.a or self.problems)

    def spelled(self) -> str:
        """All that makes an everyday row."""
        operands = f"new{self.a} @ new{self.b}"
        if self.mode == "grouped":
            operands = ", ".join("{} of {}x{}x{}".format(*x) for x in self.problems)
        elif self.mode == "ragged":
            operands += f" in {self.batch} groups along {self.split}, skew {self.skew}"
        return "; ".join([f"{self.dtype} {operands}", *self.steps])


def rows(device: str) -> list[Row]:
    """On a card, two more families are the tiny and mixed rows in another form."""
    text = Path(__file__).with_name("suite.toml").read_bytes()
    listed = msgspec.toml.decode(text, type=dict[str, list[Row]])[device]
    if device == "cpu":
        return listed
    tiny = [x for x in listed if x.family == "tiny" and x.mode == "strided"]
    return [
        *listed,
        *(_variant(x, "last", batch_last=True) for x in tiny),
        *(_variant(x, "device", sizes_on_device=True) for x in listed if x.family == "mixed"),
    ]


def everyday_rows(device: str) -> list[Row]:
    listed = msgspec.toml.decode(Path(__file__).with_name("everyday.toml").read_bytes())[device]
    return [msgspec.convert({"family": "everyday", **x}, Row) for x in listed]


def _variant(row: Row, suffix: str, **changes: bool) -> Row:
    return msgspec.structs.replace(
        row, family=f"{row.family}-{suffix}", name=f"{row.name}-{suffix}", **changes
    )
