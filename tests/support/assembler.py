"""What ptxas says of a kernel. No card is needed."""

import re
import subprocess

from gemmgen.cache import kernel_for
from gemmgen.cli.registers import ptxas
from gemmgen.plans.planned import planned_call


def assemble(folder, target, function, arrays, **options):
    """The PTX, and a report that holds no warning."""
    ptx = kernel_for(planned_call(function, arrays, target, options).recipe).binary.decode()
    assert ".local" not in ptx
    (folder / "kernel.ptx").write_text(ptx)
    command = [ptxas(), "-v", f"-arch={target}", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert not re.search("serialized|Performance Loss|ignored|warning", report), report
    return ptx, report


def spilled_bytes(report):
    return max(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", report)))
