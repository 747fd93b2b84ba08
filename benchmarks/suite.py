"""The rows of suite.toml."""

from pathlib import Path
from typing import Literal

import msgspec


class Row(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    family: str
    name: str
    mode: Literal["strided", "array", "grouped", "ragged"]
    dtype: str
    batch: int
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


def _variant(row: Row, suffix: str, **changes: bool) -> Row:
    return msgspec.structs.replace(
        row, family=f"{row.family}-{suffix}", name=f"{row.name}-{suffix}", **changes
    )
