"""Each example checks its own result."""

from pathlib import Path

import pytest

from tests.support.programs import output_of, start

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = sorted(x.stem for x in FOLDER.glob("*.py") if x.stem != "experts")


@pytest.mark.parametrize("cards", ["", pytest.param("0,1", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, cards):
    pytest.importorskip("transformers" if "transformers" in name else "torch")
    output = output_of(start(FOLDER / f"{name}.py", CUDA_VISIBLE_DEVICES=cards))
    if name == "sharded_experts" and not cards:
        assert output.count("of 2, on cpu: the same as one process") == 2
    if name == "transformers_moe":
        assert " 0 idle" not in output.splitlines()[-1]
    assert output
