"""gemmgen.torch on DTensors, shared between two processes."""

from itertools import product

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import distributed  # noqa: E402
from torch.distributed.tensor import (  # noqa: E402
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)

from gemmgen import take  # noqa: E402
from gemmgen.compiler import client  # noqa: E402
from gemmgen.torch import gemm, gemm_ragged, grouped_mm  # noqa: E402
from tests.support import depth  # noqa: E402
from tests.support.compiler import run_forked  # noqa: E402
from tests.support.tensors import RAGGED, ends_on, leaves  # noqa: E402


def check(mesh, function, tensors, placements):
    """Returns the result's placement."""
    shared = [
        distribute_tensor(x.detach(), mesh, [y]).requires_grad_(x.requires_grad)
        for x, y in zip(tensors, placements, strict=True)
    ]
    result, expected = function(*shared), function(*tensors)
    torch.testing.assert_close(result.full_tensor(), expected)
    with torch.inference_mode():
        torch.testing.assert_close(function(*shared).full_tensor(), expected)
    ours = torch.autograd.grad(
        result.full_tensor().square().sum(), [x for x in shared if x.requires_grad]
    )
    theirs = torch.autograd.grad(expected.square().sum(), [x for x in tensors if x.requires_grad])
    torch.testing.assert_close([x.full_tensor() for x in ours], list(theirs))
    return result.placements[0]


def every_placement(x):
    return [Replicate(), *map(Shard, range(x.dim()))]


def check_further_options(mesh):
    def scaled(a, b, c, y):
        return gemm(a, b, c, epilogue=np.multiply, extras=(y,))

    def taken(a, b, ends, index, y):
        return gemm_ragged(take(a, index), b, ends, epilogue=np.multiply, extras=(y,))

    whole, tensors = Replicate(), leaves("cpu", (6, 3), (3, 4), (6, 4), (4,))
    assert check(mesh, scaled, tensors, (Shard(0), whole, Shard(0), whole)) == Shard(0)
    assert check(mesh, scaled, tensors, (whole, Shard(1), Shard(1), Shard(0))) == Shard(1)
    check(mesh, scaled, tensors, (Shard(1), Shard(0), whole, whole))
    (a, b, y), index = leaves("cpu", *RAGGED["m"], (3, 1, 4)), torch.arange(9) % 4 - 1
    placements = Shard(0), Shard(2), whole, whole, Shard(2)
    check(mesh, taken, (a, b, ends_on("cpu"), index, y), placements)
    shared = [distribute_tensor(x.detach(), mesh, [whole]) for x in tensors[:2]]
    with pytest.raises(RuntimeError, match="epilogue returns a tuple"):
        gemm(*shared, epilogue=lambda x: (x, x))


def work(rank, folder, is_thorough):
    client._run = run_forked
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    mesh, ends, whole = init_device_mesh("cpu", (2,)), ends_on("cpu"), Replicate()

    a, b = leaves("cpu", *RAGGED["m"])
    # Column-parallel and row-parallel experts need no communication.
    assert check(mesh, grouped_mm, (a, b, ends), (whole, Shard(2), whole)) == Shard(1)
    assert check(mesh, grouped_mm, (a, b, ends), (Shard(1), Shard(1), whole)) == Partial()
    for activation in ("sigmoid", "swiglu"):
        for placements in [(Shard(1), Shard(1), whole), (whole, Shard(2), whole)]:
            check(
                mesh,
                lambda *x, y=activation: gemm_ragged(*x, activation=y),
                (a, b, ends),
                placements,
            )

    for split, shapes in RAGGED.items():
        a, b, bias = leaves("cpu", *shapes, (3, shapes[1][-1]))
        for placements in product(every_placement(a), every_placement(b)):
            check(mesh, grouped_mm, (a, b, ends), (*placements, whole))
            if split == "m" or is_thorough:
                check(mesh, grouped_mm, (a, b, ends, bias), (*placements, whole, whole))

    a, b, bias = leaves("cpu", (4, 5, 3), (1, 3, 4), (5, 1))
    for placements in product(every_placement(a), [whole, Shard(1), Shard(2)]):
        check(mesh, lambda a, b, x: gemm(a, b, bias=x), (a, b, bias), (*placements, whole))
    assert check(mesh, grouped_mm, leaves("cpu", (4, 5, 3), (4, 3, 4)), [Shard(0)] * 2) == Shard(0)
    check_further_options(mesh)
    distributed.destroy_process_group()


def test_every_placement_gives_the_whole_tensors_result(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(work, (tmp_path, depth.is_thorough()), 2)
