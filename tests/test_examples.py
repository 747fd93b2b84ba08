"""Each example checks its own result."""

from pathlib import Path

import pytest

from tests.support.programs import output_of, start

FOLDER = Path(__file__).parent.parent / "examples"
EXAMPLES = sorted(
    x.stem for x in FOLDER.glob("*.py") if x.stem not in ("__init__", "experts", "fused_experts")
)


@pytest.mark.parametrize("cards", ["", pytest.param("0,1", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, cards):
    pytest.importorskip("transformers" if "transformers" in name else "torch")
    output = output_of(start("-m", f"examples.{name}", CUDA_VISIBLE_DEVICES=cards))
    if name == "sharded_experts" and not cards:
        assert output.count("of 2, on cpu: the same as one process") == 2
    if name == "transformers_moe":
        assert " 0 idle" not in output.splitlines()[-1]
    assert output


def test_the_experts_compile_as_one_graph():
    torch = pytest.importorskip("torch")
    from examples.experts import Experts

    layer = Experts(*(torch.nn.Parameter(torch.randn(x)) for x in [(4, 12, 8), (4, 8, 6)]))
    tokens, (weights, choices) = torch.randn(5, 8, requires_grad=True), torch.rand(5, 4).topk(2)
    results = []
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        result = function(tokens, choices, weights)
        results.append((result, *torch.autograd.grad(result.sum(), (tokens, *layer.parameters()))))
    torch.testing.assert_close(*results)
