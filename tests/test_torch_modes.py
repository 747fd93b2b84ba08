"""PyTorch's tracers, dispatch modes and tensor subclasses, over gemmgen.torch and plain calls."""

import io
import re
import weakref
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import gemmgen  # noqa: E402
from gemmgen import api  # noqa: E402
from gemmgen.torch import gemm, gemm_ragged, grouped_mm, registry, settings  # noqa: E402
from gemmgen.torch.options import product_of  # noqa: E402
from gemmgen.torch.packing import packed  # noqa: E402
from gemmgen.torch.product import Product  # noqa: E402
from gemmgen.torch.stages import after_product, text_of  # noqa: E402
from tests.support.programs import run_script  # noqa: E402
from tests.support.tensors import (  # noqa: E402
    RAGGED,
    by_groups,
    ends_on,
    leaves,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


class Layer(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.weight = torch.nn.Parameter(*leaves(device, RAGGED["m"][1]))

    def forward(self, x, ends):
        return gemm_ragged(x, self.weight, ends, activation="swiglu")


def exported(layer, *inputs):
    rows = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(layer, inputs, dynamic_shapes=(rows, None))
    torch.export.save(program.run_decompositions(), file := io.BytesIO())
    return torch.export.load(file).module()


TRACERS = {
    "make_fx": lambda f, *x: make_fx(f)(*x),
    "make_fx before dispatch": lambda f, *x: make_fx(f, pre_dispatch=True)(*x),
    "jit.trace": lambda f, *x: torch.jit.trace(f, x),
    "symbolic_trace": lambda f, *x: torch.fx.symbolic_trace(f),
    "export": exported,
}


@pytest.mark.parametrize("name", TRACERS)
def test_each_tracer_records_the_operators(device, name):
    layer, (x, y) = Layer(device), leaves(device, (9, 3), (9, 3))
    traced = TRACERS[name](layer, x.detach(), ends_on(device))
    torch.testing.assert_close(
        with_gradients(lambda y: traced(y, ends_on(device, [1, 5, 9])), y),
        with_gradients(lambda y: by_groups(y, layer.weight, [1, 5, 9], None, "swiglu"), y),
    )


@pytest.mark.parametrize("name", list(TRACERS)[:3])
def test_a_tracer_never_drops_a_plain_call(device, name):
    x, b, out = torch.ones(3, 4, 4, device=device)
    plan, table = gemmgen.plan(gemmgen.gemm, x, b), gemmgen.Pointers.of([b])
    for call in (
        lambda x: gemmgen.gemm(x, b),
        lambda x: plan(x, b),
        lambda x: gemmgen.gemm_array(table, table, out=[out])[0] + x,
    ):
        call(x)
        with FlopCounterMode(display=False):
            assert call(x)[0, 0] >= 4
        with pytest.raises(gemmgen.Error, match=r"is being traced.*gemmgen\.torch"):
            TRACERS[name](call, x)


COMPILED = """
    import logging, warnings, gemmgen
    {imports}
    from torch._dynamo.utils import counters

    b, logged = torch.ones(4, 4), []
    made, table = plan(gemm, b, b), Pointers.of([b])
    calls = [
        lambda x: made(x + 1, b) * 2,
        lambda x: gemm_array([x + 1], table, out=[torch.empty(4, 4)])[0] * 2,
    ]
    handler = logging.Handler(logging.WARNING)
    handler.emit = logged.append
    logging.getLogger("torch._dynamo").addHandler(handler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for call in calls:
            torch.compiler.reset()
            counters.clear()
            compiled = torch.compile(call, backend="eager")
            assert [compiled(b * i)[0, 0] for i in range(3)] == [8, 16, 24]
            assert counters["graph_break"].total() == 1, counters
            assert counters["frames"]["total"] == 2, counters
        whole = lambda x: gemmgen.gemm(gemmgen.take(x + 1, torch.arange(2)), b) * 2
        assert torch.compile(whole, fullgraph=True, backend="eager")(b)[0, 0] == 16
    print([str(x.message) for x in caught if x.category is UserWarning], logged)
"""
OURS = "from gemmgen import Pointers, gemm, gemm_array, plan"


@pytest.mark.parametrize("imports", [f"{OURS}; import torch", f"import torch._dynamo; {OURS}"])
def test_torch_compile_steps_over_a_plain_call_that_it_cannot_record(imports):
    assert run_script(COMPILED.format(imports=imports)) == "[] []"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_with_no_strides_is_refused_after_a_dense_call():
    script = """
        import torch, gemmgen
        dense = torch.ones(2, 4, 4)
        for odd in [
            torch.nested.nested_tensor(list(dense)),
            torch.nested.nested_tensor(list(dense), layout=torch.jagged),
            dense.to_sparse(),
            dense.to_sparse_csr(),
            dense.to_sparse_bsc(2),
            dense.to_mkldnn(),
        ]:
            for order in (1, -1):
                gemmgen.gemm(dense, dense + 1)
                try:
                    gemmgen.gemm(*(odd, dense)[::order])
                except gemmgen.Error as error:
                    print("no dense memory" in str(error))
    """
    assert run_script(script).split() == ["True"] * 12


@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("trained", [0, 1, 2])
def test_only_what_the_needed_gradients_use_is_kept(device, trained, activation):
    inputs = leaves(device, *RAGGED["m"], (3, 4))
    given = [2 * x if i == trained else 2 * x.detach() for i, x in enumerate(inputs)]
    watchers = [weakref.ref(x.untyped_storage()) for x in given[:2]]
    result = gemm_ragged(*given[:2], ends_on(device), bias=given[2], activation=activation)
    del given
    assert [x() is not None for x in watchers] == [trained == 1, trained == 0]
    expected = by_groups(2 * inputs[0], 2 * inputs[1], bias=2 * inputs[2], activation=activation)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), inputs[trained]) for x in (result, expected))
    )


@pytest.mark.parametrize(("factor", "gradient"), [(2.0**-10, 2.0**17), (2.0**15, 2.0**-28)])
def test_a_float32_gradient_need_not_fit_float16(device, factor, gradient):
    a, b = (torch.full((1, 1), factor, dtype=torch.half, device=device) for _ in "ab")
    inputs = a.requires_grad_(), b.requires_grad_()
    for result in (
        gemm(a, b, out_dtype=torch.float32),
        gemm_ragged(a, b[None], ends_on(device, [1]), activation="relu", out_dtype="float32"),
    ):
        found = torch.autograd.grad(result, inputs, torch.full_like(result, gradient))
        assert [(x.dtype, x.item()) for x in found] == [(torch.half, factor * gradient)] * 2


@pytest.mark.parametrize("activation", [None, "relu", "sigmoid", "swiglu"])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.usefixtures("no_scripts")
def test_a_checkpoints_policy_saves_the_product(device, activation, is_compiled, monkeypatch):
    inputs, ends, products = leaves(device, *RAGGED["m"]), ends_on(device), []
    saved = [torch.ops.gemmgen.gemm.default, torch.ops.gemmgen.gemm_ragged.default]
    policy = partial(checkpoint.create_selective_checkpoint_contexts, saved)

    def layer(a, b):
        return gemm_ragged(a.sin(), b, ends, activation=activation).cos()

    def checkpointed(a, b):
        return checkpoint.checkpoint(layer, a, b, use_reentrant=False, context_fn=policy)

    expected, call = with_gradients(layer, *inputs), api.gemm_ragged
    monkeypatch.setattr(api, "gemm_ragged", lambda *x, **y: products.append(1) or call(*x, **y))
    if is_compiled:
        checkpointed = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(checkpointed, *inputs), expected)
    assert len(products) == 3


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_may_be_recomputed_under_another_mode(device, is_reentrant):
    layer, ends, (x,) = Layer(device), ends_on(device), leaves(device, (9, 3))
    (expected,) = torch.autograd.grad(layer(x, ends).sum(), x)
    result = checkpoint.checkpoint(layer, x, ends, use_reentrant=is_reentrant)
    with FlopCounterMode(display=False):
        result.sum().backward()
    torch.testing.assert_close(x.grad, expected)


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_flops_are_counted(device, activation):
    a, b = leaves(device, *RAGGED["m"])
    for groups, function in [(1, partial(gemm_ragged, offsets=ends_on(device))), (3, gemm)]:
        with FlopCounterMode(display=False) as counter:
            function(a, b, activation=activation).sum().backward()
        assert counter.get_total_flops() == 3 * groups * 2 * 9 * 3 * 4


def test_every_operator_of_the_registry_passes_opcheck(device):
    shapes = (9, 3), (3, 4), (4,), (3, 3, 4), (9, 4)
    a, b, bias, experts, before = leaves(device, *shapes, dtype=torch.float32)
    pair, plain = {"epilogue": lambda x: (x, -x)}, {"a": a.detach(), "b": b.detach()}
    swiglu, index = after_product("swiglu", "halves"), torch.arange(9, device=device) % 4 - 1
    ends, options = ends_on(device), [(bias, x, None, 2.0, None) for x in (None, "relu", "swiglu")]
    weights, down = leaves(device, (9, 1), (3, 3, 3), dtype=torch.float32)
    form = repr((None, None, False, "relu", None, None, settings.now()))
    layer = a, index.view(9, 1), weights, down, down, *[None] * 8, form
    frozen = [x.detach() if isinstance(x, torch.Tensor) else x for x in layer]
    result, *kept = torch.ops.gemmgen.experts(*frozen, True)
    samples = {
        "experts": [(*layer, False)],
        "_experts_backward": [(*frozen, *kept, result, "x weights up")],
        "gemm": [(a, b, *x) for x in options],
        "gemm_ragged": [(a, experts, ends, *options[2])],
        "_keeping": [Product(a, experts, ends, *options[2]).packed],
        "_several": [product_of((a, b, None, None, None, None, 1, None), None, pair).packed],
        "_elementwise": [(before, *packed([None]), text_of(swiglu), torch.float32)],
        "_groups": [(ends, 9)],
        "_gather": [(a, index)],
        "_scatter": [(a, index, 5)],
        "_plain": [("gemm", *packed(plain | {"out_dtype": None}), True)],
        "_quantize": [packed({"x": a.detach(), "block": (1, 32), "dtype": torch.int8})],
        "_plain_into": [("gemm", *packed(plain | {"out": "written"}), [], [before.detach()])],
        "_plain_out": [("gemm", *packed(plain | {"out": "written"}), [], [before.detach()])],
    }
    import_module("gemmgen.torch.plain")
    for operator in registry._BODIES:
        for arguments in samples.pop(operator.name().removeprefix("gemmgen::")):
            torch.library.opcheck(operator, arguments)
    assert not samples


def test_grouped_mm_takes_pytorchs_names(device):
    (a, b), ends = leaves(device, *RAGGED["m"]), ends_on(device)
    for result in (grouped_mm(mat_a=a, mat_b=b, offs=ends), grouped_mm(a=a, b=b, offs=ends)):
        torch.testing.assert_close(result, by_groups(a, b))
    with pytest.raises(TypeError, match="a and mat_a are both given"):
        grouped_mm(a, b, ends, mat_a=a)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda new: gemm(new(3, 4), new(5, 6)), "k is 4 in a and 5 in b"),
        (lambda new: gemm(new(3, 4), new(5, 6), activation="silu"), "k is 4 in a and 5 in b"),
        (lambda new: gemm(new(2, 3, 4), new(5, 4, 6)), "do not broadcast"),
        (lambda new: gemm(new(3, 4), new(4, 6), bias=new(5)), r"bias has shape \(5,\)"),
        (lambda new: gemm(new(3, 4), new(4, 6).double()), "b has type float64"),
        (lambda new: gemm(new(3, 4), new(4, 5), activation="geglu"), "even number of columns"),
        (lambda new: gemm(new(3, 4), new(4, 6), activation="mish"), "activation is 'mish'"),
        (lambda new: gemm_ragged(new(3, 4), new(2, 4, 6), new(3).int()), "2 groups"),
        (lambda new: gemm_ragged(new(3, 4), new(2, 4, 6), new(2)), "offsets has type float32"),
        (lambda new: gemm(new(3, 4), torch.ones(4, 6)), "b is on cpu, but a is on meta"),
    ],
)
def test_meta_tensors_are_refused_as_real_ones_are(call, message, trains):
    with pytest.raises(gemmgen.Error, match=message):
        call(lambda *shape: torch.empty(shape, device="meta", requires_grad=trains))


def test_symbolic_sizes_are_checked_too():
    with pytest.raises(gemmgen.Error, match="k is 4 in a and 5 in b"):
        make_fx(lambda a, b: gemm(a, b), tracing_mode="symbolic")(*leaves("cpu", (3, 4), (5, 6)))


def test_a_size_that_depends_on_data_compiles(device):
    def layer(a, b):
        return gemm(a[a[:, 0] > 0], b, activation="swiglu")

    inputs = leaves(device, (9, 3), (3, 4))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(with_gradients(compiled, *inputs), with_gradients(layer, *inputs))


def deterministic():
    torch.use_deterministic_algorithms(True)
    return nullcontext()


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    "mode",
    [
        torch.autograd.detect_anomaly,
        torch.autograd.graph.save_on_cpu,
        torch.autograd.graph.allow_mutation_on_saved_tensors,
        torch.autograd.profiler.profile,
        partial(torch.device, "meta"),
        deterministic,
    ],
)
def test_other_modes_change_no_result(device, mode):
    layer, ends, (x,) = Layer(device), ends_on(device), leaves(device, (9, 3))

    def step():
        result = layer(x, ends)
        return result, *torch.autograd.grad(result.sum(), (x, layer.weight))

    expected = step()
    try:
        with mode():
            found = step()
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(found, expected)
    with torch.inference_mode():
        torch.testing.assert_close(layer(x, ends), expected[0])


def test_private_names_stand_in_one_file():
    private = re.compile(
        r"\b(torch(?!\.ops\.gemmgen)|forward_ad|_C)(\.\w+)*\._[a-zA-Z]|from torch.* import _"
    )
    found = [
        path.name
        for path in Path(gemmgen.__file__).parent.rglob("*.py")
        if private.search(path.read_text())
    ]
    assert found == ["torch_private.py"]


WITHOUT_PRIVATE_NAMES = """
    import os, pytest, torch
    from gemmgen.arrays import torch_private

    asked = set()
    torch_private._found = asked.add

    import gemmgen
    from gemmgen import api
    from gemmgen.torch import gemm_ragged
    from tests import test_torch_modes as modes
    from tests.support.tensors import RAGGED, by_groups, ends_on, leaves, with_gradients

    device, bound, bind = os.environ["DEVICE"], [], api.bind
    inputs, ends = leaves(device, *RAGGED["m"]), ends_on(device)
    torch.testing.assert_close(
        with_gradients(lambda *x: gemm_ragged(*x, ends, activation="swiglu"), *inputs),
        with_gradients(lambda *x: by_groups(*x, activation="swiglu"), *inputs),
    )
    modes.test_a_tracer_never_drops_a_plain_call(device, "make_fx")
    modes.test_flops_are_counted(device, "swiglu")

    a, out = torch.ones(2, 4, 4, device=device)
    table = gemmgen.Pointers.of([a])
    api.bind = lambda *x: bound.append(x) or bind(*x)
    for value in (1, 2, 3):
        a.data, version = torch.full_like(a, value), out._version
        assert gemmgen.gemm(a, a, out=out)[0, 0] == 4 * value**2 and out._version > version
        assert gemmgen.gemm_array(table, [a + 1], out=[out])[0][0, 0] == 4 * value * (value + 1)
    assert torch.compile(lambda x: gemmgen.torch.gemm(x, x), backend="aot_eager")(a)[0, 0] == 36
    print(len(bound), len(asked) > 10)
"""


def test_without_private_names_calls_are_right_but_never_warm(device):
    assert run_script(WITHOUT_PRIVATE_NAMES, DEVICE=device) == "7 True"
