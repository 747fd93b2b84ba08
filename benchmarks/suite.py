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


def rows(device: str) -> list[Row]:
    text = Path(__file__).with_name("suite.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, list[Row]])[device]
