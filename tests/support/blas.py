"""Builds a BLAS, and calls it with matrices that lie in padding."""

import ctypes
from typing import NamedTuple

import numpy as np

from gemmgen.bundles.blas import building
from gemmgen.bundles.blas.variants import LETTERS
from gemmgen.cli import blas_bundle
from tests.support.places import Stored

ROW_MAJOR, COL_MAJOR = 101, 102


def build(folder, letters, target, shapes=(), **flags):
    blas_bundle.build(letters, shapes, flags, [target], folder)
    return folder


def keep_only(monkeypatch, is_kept):
    """Spares the compiles of other variants, which must then not be called."""
    every = building.variants
    monkeypatch.setattr(building, "variants", lambda *x: (y for y in every(*x) if is_kept(y[0])))


def pointer(x):
    return ctypes.c_void_p(x.ctypes.data if isinstance(x, np.ndarray) else x)


class Batch(NamedTuple):
    """`ints` has the transposes, sizes and leading dimensions, by their parameters' names."""

    place: object
    letter: str
    ints: dict
    scalars: tuple
    operands: list
    c: Stored
    expected: np.ndarray

    @staticmethod
    def of(
        place,
        letter,
        transposes,
        count,
        shape,
        alpha=2,
        beta=-1,
        layout=COL_MAJOR,
        pad=1,
        shares_a=False,
    ):
        (m, n, k), dtype, is_by_columns = shape, str(LETTERS[letter]), layout == COL_MAJOR
        a, b, c = (place.numbers(dtype, count, *x) for x in ((m, k), (k, n), (m, n)))
        a = a[:1] if shares_a else a
        ints, operands = {"m": m, "n": n, "k": k, "count": count}, []
        for name, x, how in zip(
            "abc", (a, b, c if beta else c * np.nan), f"{transposes}N", strict=True
        ):
            x = {"N": x, "T": x.mT, "C": x.mT.conj()}[how]
            pitch = max(x.shape[1 if is_by_columns else 2], 1) + pad
            stored = place.output(x.shape, dtype, x, transposed=is_by_columns, pitch=pitch)
            ints |= {f"trans{name}": "NTC".index(how), f"ld{name}": pitch}
            ints[f"stride{name}"] = stored.window[1][0] * (len(x) == count)
            operands.append(stored)
        return Batch(place, letter, ints, (alpha, beta), operands, stored, alpha * a @ b + beta * c)

    def starts(self):
        return [
            self.place.address(x.memory) + x.window[2] * x.before.itemsize for x in self.operands
        ]

    def tables(self):
        steps = np.arange(self.ints["count"]) * self.c.before.itemsize
        return [
            x + steps * self.ints[f"stride{y}"] for x, y in zip(self.starts(), "abc", strict=True)
        ]

    def check(self):
        self.c.check(self.expected)


def strided(library, batch, layout=COL_MAJOR, **change):
    """oneMKL's call. Returns the status."""
    x = batch.ints | dict(zip("abc", batch.starts(), strict=True)) | change
    scalars = np.array(batch.scalars, batch.c.before.dtype)
    real = {"s": ctypes.c_float, "d": ctypes.c_double}.get(batch.letter)
    alpha, beta = (real(scalars[i]) if real else pointer(scalars[i:]) for i in range(2))
    a, b, c = ((pointer(x[y]), x[f"ld{y}"], x[f"stride{y}"]) for y in "abc")
    head = layout, 111 + x["transa"], 111 + x["transb"], x["m"], x["n"], x["k"]
    call = getattr(library, f"gemmgen_{batch.letter}gemm_batch_strided")
    return call(*head, alpha, *a, *b, beta, *c, x["count"])


def groups(library, batches, layout=COL_MAJOR, **change):
    """oneMKL's call, with a group for each batch."""
    x = {name: np.array([y.ints[name] for y in batches], np.int32) for name in batches[0].ints}
    x |= zip(
        "abc", map(np.concatenate, zip(*(y.tables() for y in batches), strict=True)), strict=True
    )
    x["alpha"], x["beta"] = np.array(
        [y.scalars for y in batches], batches[0].c.before.dtype
    ).T.copy()
    x |= {name: x[name] + 111 for name in ("transa", "transb")} | change
    names = "transa transb m n k alpha a lda b ldb beta c ldc"
    call = getattr(library, f"gemmgen_{batches[0].letter}gemm_batch")
    return call(layout, *(pointer(x[y]) for y in names.split()), len(batches), pointer(x["count"]))


def on_a_card(library, batch, is_strided, stream=None, **change):
    """One of cuBLAS's calls. The tables must outlive it, so they are added to the batch."""
    starts = batch.starts()
    if not is_strided:
        tables = [batch.place.put(x) for x in batch.tables()]
        batch.ints["tables"], starts = tables, map(batch.place.address, tables)
    x = batch.ints | dict(zip("abc", starts, strict=True)) | change
    scalars = np.array(batch.scalars, batch.c.before.dtype)
    a, b, c = (
        (pointer(x[y]), x[f"ld{y}"], *[ctypes.c_longlong(x[f"stride{y}"])] * is_strided)
        for y in "abc"
    )
    head = pointer(stream), x["transa"], x["transb"], x["m"], x["n"], x["k"]
    call = getattr(library, f"gemmgen{batch.letter.upper()}gemm{'Strided' * is_strided}Batched")
    return call(*head, pointer(scalars), *a, *b, pointer(scalars[1:]), *c, x["count"])
