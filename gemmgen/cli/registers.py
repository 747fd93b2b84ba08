"""How many registers a kernel's functions use."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

from gemmgen.compiler.client import stage_text
from gemmgen.compiler.messages import Recipe
from gemmgen.model.kernel import Kernel
from gemmgen.targets.chip import CpuChip, RocmChip, chip_named

_AMD_METADATA = ("name", "sgpr_count", "vgpr_count", "vgpr_spill_count")


def ptxas() -> str | None:
    packaged = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas")
    return next(map(str, packaged), None) or shutil.which("ptxas")


def register_lines(recipe: Recipe, kernel: Kernel) -> list[str]:
    chip = chip_named(recipe.target)
    if isinstance(chip, CpuChip):
        used = set(re.findall(r"(?:[xyz]mm|\b[vq])(\d+)\b", stage_text(recipe, "asm")))
        return [f"  registers: {len(used)} vectors of {chip.vector_bytes} bytes"]
    if isinstance(chip, RocmChip):
        pattern = ".*?".join(rf"\.{key}: +(\w+)" for key in _AMD_METADATA)
        return [
            f"  registers of {name}: {vector} vector and {scalar} scalar, {spilled} spilled"
            for name, scalar, vector, spilled in re.findall(
                pattern, stage_text(recipe, "asm"), re.S
            )
        ]
    if not (assembler := ptxas()):
        return ["  registers: only ptxas assigns them; pip install nvidia-cuda-nvcc brings it"]
    command = [assembler, "-v", f"-arch={chip.name}", "-o", os.devnull, "-"]
    said = subprocess.run(command, input=kernel.binary, capture_output=True).stderr.decode()
    pattern = r"properties for (\w+).*?(\d+) bytes spill stores.*?Used (\d+) registers"
    return [
        f"  registers of {name}: {count} a thread, {spilled} bytes spilled"
        for name, spilled, count in re.findall(pattern, said, re.S)
    ] or [f"  registers: unknown, since ptxas said: {' '.join(said.split())}"]
