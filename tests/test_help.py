"""`help()` is a reference: it names each argument, and its example runs."""

import doctest
import inspect
import operator
import re
from pathlib import Path

import pytest

import gemmgen
from gemmgen.calls.options import Options

NAMES = [*gemmgen.__all__, "Pointers.of", "torch.gemm", "torch.gemm_ragged", "torch.grouped_mm"]
NAMES += ["torch.einsum", "jax.gemm", "jax.ragged_dot"]
METHODS = ["Plan.__call__", "Plan.ir", "Plan.with_ir", "Quantized.dequantize"]


def named(name):
    if name.startswith(("torch", "jax")):
        pytest.importorskip(name.partition(".")[0])
    return operator.attrgetter(name)(gemmgen)


@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(name):
    text = inspect.getdoc(named(name))
    example = doctest.DocTestParser().get_doctest(text, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted
    assert not failed


@pytest.mark.parametrize("name", [x for x in NAMES + METHODS if x not in ("Error", "Plan")])
def test_each_argument_is_listed(name):
    found = named(name)
    wanted = set(inspect.signature(found).parameters) - {"self"} if callable(found) else set()
    if name.startswith("gemm"):
        wanted = wanted - {"options"} | set(Options.__annotations__)
    arguments = re.search(r"Args:\n(.*?)(\n\n|$)|$", inspect.getdoc(found), re.S)[1] or ""
    assert set(re.findall(r"^    (\w+):", arguments, re.M)) == wanted


def test_the_changelog_starts_with_this_version():
    changelog = (Path(__file__).parent.parent / "CHANGELOG.md").read_text()
    assert re.search(r"^## (\S+)", changelog, re.M)[1] == gemmgen.__version__
