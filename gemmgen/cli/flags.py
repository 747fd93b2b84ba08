"""PROBLEM: the flags of hipblaslt-bench that say what to multiply. Matrices are column-major."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, NamedTuple

from typer import Option

from gemmgen.model.dtypes import DType
from gemmgen.model.errors import ArgumentError

PRECISIONS = {
    "f16_r": DType.FLOAT16,
    "bf16_r": DType.BFLOAT16,
    "f32_r": DType.FLOAT32,
    "f64_r": DType.FLOAT64,
    "h": DType.FLOAT16,
    "s": DType.FLOAT32,
    "d": DType.FLOAT64,
}
_LIMIT = 2**31 - 1


def _count(*names: str, text: str) -> Any:
    return Option(*names, min=0, max=_LIMIT, metavar="N", help=text)


def _pitch(operand: str) -> Any:
    text = f"Leading dimension of {operand.upper()}. A smaller one than it needs is raised."
    return Option(f"--ld{operand}", min=0, metavar="N", help=text, show_default=False)


def _transpose(operand: str) -> Any:
    return Option(f"--trans{operand}", metavar="N|T", help=f"Whether {operand} is transposed.")


class Stored(NamedTuple):
    """A matrix as it lies in memory: `columns` runs of `rows` elements, `pitch` apart."""

    rows: int
    columns: int
    pitch: int
    is_transposed: bool

    @property
    def stride(self) -> int:
        return self.pitch * self.columns

    @property
    def shape(self) -> tuple[int, int]:
        """As it enters the product."""
        return (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)

    @property
    def strides(self) -> tuple[int, int]:
        return (self.pitch, 1) if self.is_transposed else (1, self.pitch)


@dataclass(frozen=True)
class ProblemFlags:
    m: Annotated[int, _count("-m", "--sizem", text="Rows of D.")] = 128
    n: Annotated[int, _count("-n", "--sizen", text="Columns of D.")] = 128
    k: Annotated[int, _count("-k", "--sizek", text="Length of each sum.")] = 128
    lda: Annotated[int, _pitch("a")] = 0
    ldb: Annotated[int, _pitch("b")] = 0
    ldc: Annotated[int, _pitch("c")] = 0
    ldd: Annotated[int, _pitch("d")] = 0
    trans_a: Annotated[str, _transpose("A")] = "N"
    trans_b: Annotated[str, _transpose("B")] = "N"
    alpha: Annotated[float, Option(help="Factor of the product.")] = 1.0
    beta: Annotated[float, Option(help="Factor of C.")] = 0.0
    precision: Annotated[
        str, Option("-r", "--precision", metavar="TYPE", help="f16_r, bf16_r, f32_r or f64_r.")
    ] = "f16_r"
    batch_mode: Annotated[
        int, Option("--batch_mode", min=0, max=1, help="0 for strided, 1 for arrays of pointers.")
    ] = 0
    batch_count: Annotated[int, _count("--batch_count", text="Number of products.")] = 1

    def __post_init__(self) -> None:
        for flag, value in (("--transA", self.trans_a), ("--transB", self.trans_b)):
            if value.upper() not in ("N", "T", "C"):
                raise ArgumentError(f"{flag} is {value!r}; it must be N, T or C")
        if self.precision.lower() not in PRECISIONS:
            raise ArgumentError(
                f"--precision is {self.precision!r}; it must be one of {', '.join(PRECISIONS)}"
            )

    @property
    def dtype(self) -> DType:
        return PRECISIONS[self.precision.lower()]

    def stored(self, operand: str) -> Stored:
        rows, columns, pitch, transpose = {
            "a": (self.m, self.k, self.lda, self.trans_a),
            "b": (self.k, self.n, self.ldb, self.trans_b),
            "c": (self.m, self.n, self.ldc, "N"),
            "d": (self.m, self.n, self.ldd, "N"),
        }[operand]
        if is_transposed := transpose.upper() != "N":
            rows, columns = columns, rows
        return Stored(rows, columns, max(pitch, rows), is_transposed)

    @property
    def operands(self) -> str:
        return "abcd" if self.beta else "abd"

    @property
    def stored_bytes(self) -> int:
        elements = sum(self.stored(name).stride for name in self.operands)
        return elements * self.batch_count * self.dtype.size


def takes_problem(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the problem's flags in place of its first parameter."""
    shared = inspect.signature(ProblemFlags).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def with_flags(**values: Any) -> None:
        command(ProblemFlags(**{name: values.pop(name) for name in shared}), **values)

    parameters = [*shared.values(), *own]
    with_flags.__annotations__ = {x.name: x.annotation for x in parameters}
    with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
    return with_flags
