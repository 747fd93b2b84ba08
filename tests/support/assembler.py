"""What ptxas, or AMD's assembly, says of a kernel. No card is needed."""

import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from gemmgen.cache import kernel_for
from gemmgen.cli.registers import ptxas
from gemmgen.compiler.client import stage_text
from gemmgen.plans.planned import planned_call
from tests.support.kept import kept


def report_on(ptx, target):
    def run():
        with TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_text(ptx)
            command = [ptxas(), "-v", f"-arch={target}", "kernel.ptx"]
            return subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.STDOUT)

    return kept((subprocess.check_output([ptxas(), "--version"]), target, ptx), run)


def assemble(target, function, arrays, **options):
    """The PTX, and a report that holds no warning."""
    ptx = kernel_for(planned_call(function, arrays, target, options).recipe).binary.decode()
    assert ".local" not in ptx
    report = report_on(ptx, target)
    assert not re.search("serialized|Performance Loss|ignored|warning", report), report
    return ptx, report


def spilled_bytes(report):
    return max(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", report)))


def amd_assembly(target, function, *arrays, **options):
    """Of the default configuration, which must not spill."""
    text = stage_text(planned_call(function, arrays, target, options).recipe, "asm")
    sizes = re.findall(r"\.(?:[sv]gpr_spill_count|private_segment_fixed_size): +(\d+)", text)
    assert set(sizes) == {"0"}
    return text
