"""One expert layer of Qwen3-30B-A3B, forward and backward, beside the same on torch._grouped_mm."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from benchmarks.measure import WrongResultError
from benchmarks.timing import median_seconds
from examples.experts import Experts
from examples.fused_experts import FusedExperts

EXPERTS, TOP, HIDDEN, WIDTH, TOKENS = 128, 8, 2048, 768, 4096
_MOST_DIFFERENCE = 0.02


class Step(NamedTuple):
    """`peak_bytes` is what it allocates beyond the weights and its inputs."""

    seconds: float
    seconds_in_a_graph: float
    peak_bytes: int


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return silu(gate) * up


class _OnGroupedMm(Experts):
    def __init__(self, ours: Experts, activate: Callable[[Tensor], Tensor]) -> None:
        super().__init__(ours.gate_up_proj, ours.down_proj)
        self._activate = activate

    def up(self, rows: Tensor, ends: Tensor) -> Tensor:
        return self._activate(torch._grouped_mm(rows, self.gate_up_proj.mT, offs=ends))

    def down(self, hidden: Tensor, ends: Tensor) -> Tensor:
        return torch._grouped_mm(hidden, self.down_proj.mT, offs=ends)


def layer_steps() -> dict[str, Step]:
    """gemmgen's two first. All sort, copy and add up their rows with the same code."""
    torch.manual_seed(0)
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    shapes = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    ours = Experts(*(nn.Parameter(random(x) / x[-1] ** 0.5) for x in shapes))
    tokens, gradient = random(TOKENS, HIDDEN).requires_grad_(), random(TOKENS, HIDDEN)
    # Each expert has a popularity of its own, so groups are uneven.
    weights, choices = (random(TOKENS, EXPERTS) + random(EXPERTS) / 4).softmax(1).topk(TOP)
    inputs = tokens, weights.requires_grad_(), *ours.parameters()

    def step(layer: Experts) -> tuple[Tensor, ...]:
        for x in inputs:
            x.grad = None
        result = layer(tokens, choices, weights)
        result.backward(gradient)
        return result.detach(), *(x.grad for x in inputs)

    layers = {
        "fused": FusedExperts(ours.gate_up_proj, ours.down_proj),
        "operators": ours,
        "torch._grouped_mm": _OnGroupedMm(ours, _swiglu),
        "torch._grouped_mm, swiglu compiled": _OnGroupedMm(ours, torch.compile(_swiglu)),
    }
    for name in list(layers)[:2]:
        for mine, theirs in zip(step(layers[name]), step(layers["torch._grouped_mm"]), strict=True):
            if not (mine - theirs).abs().max() <= _MOST_DIFFERENCE * theirs.abs().max():
                raise WrongResultError(f"{name}: the result or a gradient differs from the peer's")
    steps = {name: partial(step, layer) for name, layer in layers.items()}
    seconds = median_seconds(steps, "cuda")
    peaks = {name: _peak_bytes(x, inputs) for name, x in steps.items()}
    replayed = median_seconds({name: _captured(x) for name, x in steps.items()}, "cuda")
    return {name: Step(seconds[name], replayed[name], peaks[name]) for name in steps}


def _captured(step: Callable[[], object]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return partial(graph.replay)


def _peak_bytes(step: Callable[[], object], inputs: tuple[Tensor, ...]) -> int:
    for x in inputs:
        x.grad = None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return int(torch.cuda.max_memory_allocated() - before)
