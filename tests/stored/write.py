"""Writes the samples that the current formats lack. One that exists is never written again."""

import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import gemmgen
from gemmgen import ROW, Placeholder, records
from gemmgen.bundles import manifest

FOLDER = Path(__file__).parent
TARGET = "x86-64-v3"
TUNED = Placeholder((3, 200, 72), "float32"), Placeholder((3, 72, 136), "float32")


def plans():
    up = Placeholder((range(1, 65), 64), "float16"), Placeholder((64, 128), "float16")
    square, ends = Placeholder((8, 8), "float32"), Placeholder((2,), "int64")
    stack = Placeholder((2, 8, 8), "float32")
    codes, scales = Placeholder((8, 4), "uint8"), Placeholder((8, 1), "float32")
    int4 = gemmgen.Quantized(codes, scales, (1, 32), element="uint4", zeros=8)
    out = gemmgen.Quantized(Placeholder((8, 8), "int8"), scales, (1, 32))
    plain = gemmgen.plan(gemmgen.gemm, square, square, alpha=3, target=TARGET)
    return {
        "up": [
            gemmgen.plan(gemmgen.gemm, *up, activation="relu", target=target)
            for target in (TARGET, "sm_90a", "gfx942")
        ],
        "experts": gemmgen.plan(
            gemmgen.gemm_ragged,
            *(square, stack, ends),
            gate="halves",
            epilogue=lambda gate, up, row: np.maximum(gate, 0) * up + row,
            extras=(ROW,),
            target=TARGET,
        ),
        "listed": gemmgen.plan(gemmgen.gemm_grouped, [square] * 2, [square] * 2, target=TARGET),
        "edited": plain.with_ir(plain.ir("linalg").replace("arith.mulf", "arith.addf")),
        "picked": gemmgen.plan(
            gemmgen.gemm,
            *(gemmgen.take(square, ends), square),
            epilogue=lambda x: (x, x.sum(-1)),
            target=TARGET,
        ),
        "counted": gemmgen.plan(gemmgen.gemm, stack, stack, out=stack, counts=ends, target=TARGET),
        "quantized": gemmgen.plan(gemmgen.gemm, square, int4.T, out=out, target=TARGET),
        "joined": gemmgen.plan(gemmgen.gemm, stack, stack, segments=ends, target=TARGET),
    }


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    bundle, record = (
        FOLDER / f"bundle-{manifest.FORMAT}.tar.xz",
        FOLDER / f"record-{records.FORMAT}.json",
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GEMMGEN_CACHE_DIR"] = folder
        if not bundle.exists():
            gemmgen.build(plans(), f"{folder}/bundle")
            with tarfile.open(bundle, "w:xz") as archive:
                archive.add(f"{folder}/bundle", "bundle", filter=_anonymous)
        if not record.exists():
            gemmgen.plan(gemmgen.gemm, *TUNED, target=TARGET).tune()
            shutil.copyfile(*records.stored_records(), record)


if __name__ == "__main__":
    main()
