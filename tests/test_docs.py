"""The manual's Python runs, and its IR is what the compiler prints."""

import re
from pathlib import Path

import pytest

from gemmgen.compiler.messages import STAGES
from tests.support.programs import run_script

ROOT = Path(__file__).parent.parent
ARCHITECTURE = ROOT / "docs/architecture.md"


def python_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))


PAGES = [x for x in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if python_of(x)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page):
    run_script(python_of(page))


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.mark.parametrize("stage", STAGES)
def test_an_excerpt_is_the_compilers_own(stage):
    """Its lines are whole lines of the IR, in order. `...` stands for any text."""
    section = ARCHITECTURE.read_text().partition(f"\n### {stage}\n")[2].partition("\n##")[0]
    (excerpt,) = re.findall(r"```\w+\n(.*?)```", section, re.S)
    remaining = iter(lines_of(run_script(f"{python_of(ARCHITECTURE)}\nprint(plan.ir({stage!r}))")))
    for line in (x for x in lines_of(excerpt) if x != "..."):
        pattern = re.compile(".*".join(map(re.escape, line.split("..."))))
        assert any(map(pattern.fullmatch, remaining)), line
