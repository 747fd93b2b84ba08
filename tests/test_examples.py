"""Each example checks its own result."""

from pathlib import Path

import pytest

from tests.support.programs import output_of, start

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = sorted(x.stem for x in FOLDER.glob("*.py") if x.stem != "__init__")


@pytest.mark.parametrize("cards", ["", pytest.param("0", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, cards):
    pytest.importorskip("torch")
    assert output_of(start("-m", f"examples.{name}", CUDA_VISIBLE_DEVICES=cards))


def test_gptq_in_activation_order_is_refused():
    torch = pytest.importorskip("torch")
    from examples.gptq_and_awq import from_gptq

    qweight, qzeros, scales = torch.ones(8, 8).int(), torch.ones(2, 1).int(), torch.ones(2, 8)
    assert from_gptq(qweight, qzeros, scales, torch.arange(64) // 32, 32).shape == (8, 64)
    with pytest.raises(ValueError, match="activation order"):
        from_gptq(qweight, qzeros, scales, torch.arange(64) % 2, 32)
