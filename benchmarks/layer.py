"""An expert layer, from the router's choices to the sum, beside transformers and triton_kernels."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import cycle, islice, repeat
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from benchmarks.layer_workload import Batch, Contender, Layer, Model
from benchmarks.measure import WrongResultError, compiling_processes
from benchmarks.peers import or_left_out
from benchmarks.timing import CALLS_IN_A_ROUND, ROUNDS, Call, captured, median_seconds

QWEN3 = Model("qwen3", experts=128, top=8, hidden=2048, width=768)
GPT_OSS = Model("gpt-oss", experts=32, top=4, hidden=2880, width=2880)
_QUANTIZED = GPT_OSS.in_format("mxfp4"), GPT_OSS.in_format("int4"), QWEN3.in_format("block-fp8")
# As shares of the largest element. Rounding each product's input to fp8 costs about 0.05.
_MOST_DIFFERENCE, _MOST_DIFFERENCE_IN_FP8 = 0.03, 0.12
_STEPS_IN_A_LOOP, _FEWEST_CHANGING_TOKENS = 32, 128


class Case(NamedTuple):
    """On a GPU, `forward` and `backward`, which includes it, are replays of a graph. The others
    are loops of forward passes outside one; in `changing`, `tokens` is the most in a step."""

    model: Model
    tokens: int
    kind: Literal["forward", "backward", "eager", "changing"]

    @property
    def name(self) -> str:
        return f"{self.model.name}-{self.tokens}-{self.kind}"

    @property
    def names(self) -> set[str]:
        """Each of these asks for it."""
        return {"layer", self.model.name, self.name}

    @property
    def is_a_loop(self) -> bool:
        return self.kind in ("eager", "changing")


class Timed(NamedTuple):
    """Each contender's time for one step. On a GPU, also the memory that it keeps for backward, and
    the most that it takes beyond the weights and its inputs."""

    case: Case
    seconds: dict[str, float]
    kept_bytes: dict[str, int]
    peak_bytes: dict[str, int]


CASES = (
    *(Case(QWEN3, tokens, "forward") for tokens in (1, 16, 128, 4096, 16384)),
    *(Case(QWEN3, tokens, "backward") for tokens in (1, 16, 128, 4096, 16384)),
    Case(QWEN3, 1, "eager"),
    Case(QWEN3, 2048, "changing"),
    Case(GPT_OSS, 4096, "forward"),
    *(Case(model, tokens, "forward") for model in _QUANTIZED for tokens in (1, 16, 128, 4096)),
    Case(_QUANTIZED[0], 4096, "backward"),
    Case(_QUANTIZED[0], 1, "eager"),
)


def compile_ahead(cases: Sequence[Case], device: str) -> None:
    with compiling_processes(len(cases)) as each:
        each(_run_once, [(case, device) for case in cases])


def _run_once(case: Case, device: str) -> None:
    """Whatever fails here fails again, and is reported, when the case is timed."""
    with suppress(Exception):
        layer = Layer(case.model, device)
        batch, gradient = _inputs(case, layer)
        for contender in _contenders(case, layer).values():
            with suppress(Exception):
                _step(contender, layer, batch, gradient)
        del layer, batch, gradient, contender
    torch.cuda.empty_cache()


def timed(case: Case, device: str, rounds: int = ROUNDS) -> Timed:
    layer = Layer(case.model, device)
    batch, gradient = _inputs(case, layer)
    expected = _step(layer.in_float32, layer, batch, gradient)
    calls, kept, peaks = dict[str, Call](), dict[str, int](), dict[str, int]()
    for name, contender in _contenders(case, layer).items():
        step = partial(_step, contender, layer, batch, gradient)
        with nullcontext() if "gemmgen" in name else or_left_out(f"{case.name}: {name}"):
            # The first step's peak has any copy of the weights that later ones would reuse.
            with _noting_the_peak(peaks, name) if device == "cuda" else nullcontext():
                found = step()
            _check(name, found, expected, case.model)
            del found
            if device == "cuda" and gradient is not None:
                kept[name] = _kept_bytes(contender, batch)
            if case.is_a_loop:
                calls[name] = _loop(contender, _batches(case, batch))
            else:
                calls[name] = captured(step) if device == "cuda" else step
    if not case.is_a_loop:
        return Timed(case, median_seconds(calls, device, rounds, leaves_l2_clean=True), kept, peaks)
    if case.kind == "changing" and device == "cuda":
        # A token fewer at each step, so that the other loops' sizes stay unseen.
        calls["gemmgen, in graphs"] = _loop_of_graphs(layer, _batches(case, batch, 1), rounds)
    # The host's clock: a flush of L2 would hide the time that the host takes.
    totals = median_seconds(calls, "cpu", rounds)
    return Timed(case, {name: x / _STEPS_IN_A_LOOP for name, x in totals.items()}, {}, {})


def _inputs(case: Case, layer: Layer) -> tuple[Batch, Tensor | None]:
    """With a backward pass, the result's gradient is one."""
    batch = layer.batch(case.tokens)
    return batch, layer.normal(*batch.x.shape) if case.kind == "backward" else None


def _contenders(case: Case, layer: Layer) -> dict[str, Contender]:
    found = layer.contenders(has_backward=case.kind == "backward")
    if case.kind == "changing":
        # It would spend minutes compiling for new sizes.
        found = {name: x for name, x in found.items() if "triton" not in name}
    if not case.is_a_loop and not layer.quantized:
        found["gemmgen, batch_invariant"] = layer.batch_invariant
    return found


def _step(
    contender: Contender, layer: Layer, batch: Batch, gradient: Tensor | None
) -> list[Tensor]:
    """The result, and every input's gradient if it is given the result's."""
    with torch.set_grad_enabled(gradient is not None):
        result = contender(batch)
    if gradient is None:
        return [result]
    inputs = batch.x, batch.weights, *layer.parameters.values()
    return [result.detach(), *torch.autograd.grad(result, inputs, gradient.to(result.dtype))]


def _check(name: str, found: Sequence[Tensor], expected: Sequence[Tensor], model: Model) -> None:
    most = _MOST_DIFFERENCE_IN_FP8 if model.quantized == "block-fp8" else _MOST_DIFFERENCE
    for ours, exact in zip(found, expected, strict=True):
        if not (ours - exact).abs().max() <= most * exact.abs().max():
            raise WrongResultError(f"{name}: the result or a gradient differs from float32's")


def _batches(case: Case, batch: Batch, fewer: int = 0) -> Iterator[Batch]:
    """No number of tokens comes again before all the others have, so a cache of sizes is of no
    help."""
    if case.kind != "changing":
        return repeat(batch)
    counts = list(range(min(_FEWEST_CHANGING_TOKENS, case.tokens // 2), case.tokens + 1, 2))
    random.Random(0).shuffle(counts)
    return (Batch(*(x[: count - fewer] for x in batch)) for count in cycle(counts))


def _loop(contender: Callable[[Any], object], steps: Iterator[Any]) -> Call:
    def loop() -> None:
        with torch.no_grad():
            for step in islice(steps, _STEPS_IN_A_LOOP):
                contender(step)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    return loop


def _loop_of_graphs(layer: Layer, batches: Iterator[Batch], rounds: int) -> Call:
    """The steps of so many rounds, each captured beforehand."""
    graphs, pool = [], torch.cuda.graph_pool_handle()
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        for batch in islice(batches, rounds * (CALLS_IN_A_ROUND + 1) * _STEPS_IN_A_LOOP):
            graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool)
            layer.on_gemmgen(batch)
            graph.capture_end()
    return _loop(torch.cuda.CUDAGraph.replay, iter(graphs))


@contextmanager
def _noting_the_peak(peaks: dict[str, int], name: str) -> Iterator[None]:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    peaks[name] = torch.cuda.max_memory_allocated() - before


def _kept_bytes(contender: Contender, batch: Batch) -> int:
    before = torch.cuda.memory_allocated()
    result = contender(batch)
    return int(torch.cuda.memory_allocated() - before - result.nbytes)
