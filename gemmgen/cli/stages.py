"""`gemmgen ir`: prints or writes a kernel's stages, and says what it uses."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from typer import echo

from gemmgen import cache
from gemmgen.calls.machines import machine_like
from gemmgen.calls.prepared import prepare
from gemmgen.cli.edited_ir import with_its_flags
from gemmgen.cli.problem import Line
from gemmgen.cli.registers import register_lines
from gemmgen.cli.stage_folder import holds, write_stages
from gemmgen.cli.values import one_of
from gemmgen.compiler.client import stage_text
from gemmgen.compiler.messages import STAGES
from gemmgen.plans.explain import choice_lines
from gemmgen.plans.planned import PlannedCall
from gemmgen.targets.chip import Chip, CudaChip, chip_named


def ir(line: Line, target: str, stage: str, folder: str | None, is_quiet: bool) -> None:
    one_of("--stage", stage, STAGES)
    chip = chip_named(target)
    edited, planned = line.edited_ir, line.planned(machine_like(chip))[""]
    with ThreadPoolExecutor() as pool:
        report = pool.submit(list if is_quiet else lambda: _report(planned))
        names = STAGES if folder else (stage,)
        texts = dict(
            zip(names, pool.map(lambda x: stage_text(planned.recipe_for(x), x), names), strict=True)
        )
    lines = report.result()
    if edited is None and "linalg" in texts:
        texts["linalg"] = with_its_flags(texts["linalg"], dict(line.given))
    if folder:
        files = {f"{x}.{_suffix(x, chip)}": text for x, text in texts.items()}
        if edited is not None and holds(Path(folder, "linalg.mlir"), edited):
            # That is the input itself, whose comments and spelling are its author's.
            del files["linalg.mlir"]
        write_stages(Path(folder), files)
    elif sys.stdout.isatty():
        from gemmgen.cli.highlight import highlighted

        echo(highlighted(texts[stage], _suffix(stage, chip)), nl=False)
    else:
        echo(texts[stage], nl=False)
    for each in lines:
        echo(each, err=True)


def _report(planned: PlannedCall) -> list[str]:
    kernel = cache.kernel_for(planned.recipe)
    prepared = prepare(kernel, planned.problem, planned.machine.capacity, planned.max_workspace)
    return [*choice_lines(planned, prepared), *register_lines(planned.recipe, kernel)]


def _suffix(stage: str, chip: Chip) -> str:
    return {"llvm": "ll", "asm": "ptx" if isinstance(chip, CudaChip) else "s"}.get(stage, "mlir")
