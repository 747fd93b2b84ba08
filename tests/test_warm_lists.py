"""A warm call with lists skips the checks, so whatever has changed in them must still be seen."""

import gc
import random
import threading
import weakref
from functools import partial

import numpy as np
import pytest

import gemmgen
from gemmgen import api
from gemmgen.arrays import readers, staging
from gemmgen.calls.bind import bind
from gemmgen.calls.list_replays import ListReplays
from gemmgen.calls.lists import overlap as list_overlap
from gemmgen.calls.lists import replay as list_replay
from gemmgen.calls.lists import survey as list_survey
from gemmgen.calls.lists.replay import ListReplay
from gemmgen.calls.lists.survey import Surveyor
from gemmgen.calls.prepared import Prepared
from gemmgen.model.kernel import Kernel
from gemmgen.runtime import cuda_copies
from tests.test_warm_calls import forbid_checks

REMEMBER = ListReplays._remember_lists
SHAPES = [(9, 16, 24), (20, 8, 16), (0, 8, 8), (1, 24, 8)]


@pytest.fixture
def warm(anywhere, monkeypatch):
    """Any place. The lane runner's tables go up by its library, as long ones do on a GPU."""
    monkeypatch.setattr(ListReplays, "_remember_lists", REMEMBER)
    if getattr(anywhere, "name", "") == "lane runner":
        monkeypatch.setattr(cuda_copies, "LONGEST_COPY", 0)
        monkeypatch.setattr(cuda_copies, "sender", lambda *arguments: None)
        monkeypatch.setattr(staging, "_idle", {})
    for replays in api._REPLAYS.values():
        monkeypatch.setattr(replays, "_listed", {})
    return anywhere


def factors(place, shapes):
    """The lists of A and of B, and the products."""
    values = [(place.integers(m, k), place.integers(k, n)) for m, n, k in shapes]
    a, b = ([place.input(x) for x in each] for each in zip(*values, strict=True))
    return a, b, [x @ y for x, y in values]


def check_all(place, results, expected):
    for d, x in zip(results, expected, strict=True):
        place.check(d, x)


@pytest.mark.parametrize("sequence", [list, tuple])
def test_other_lists_of_other_sizes_are_warm_and_right(warm, sequence, monkeypatch):
    def call(more):
        a, b, products = factors(warm, [(m + more * (m > 1), n, k) for m, n, k in SHAPES])
        outputs = [warm.output(x.shape) for x in products]
        out = sequence(x.array for x in outputs)
        assert gemmgen.gemm_grouped(sequence(a), sequence(b), out=out, alpha=2.0 + more) is out
        for d, x in zip(outputs, products, strict=True):
            d.check((2 + more) * x)
        check_all(warm, gemmgen.gemm_grouped(sequence(a), sequence(b)), products)

    call(0)
    forbid_checks(monkeypatch)
    for more in (0, 1, 0, 2):
        call(more)


def test_lists_are_warm_beside_arrays_and_pointers(place, monkeypatch):
    weights, bias = place.integers(3, 16, 8), place.integers(8)
    b = gemmgen.Pointers.of([place.input(x) for x in weights])

    def call(rows):
        left, old = ([place.integers(m, x) for m in rows] for x in (16, 8))
        outputs = [place.output(x.shape, values=x) for x in old]
        out, a = [x.array for x in outputs], [place.input(x) for x in left]
        scales = [place.input(np.full((1, 1), x), "float32") for x in (1, 2, 4)]
        gemmgen.gemm_grouped(a, b, out, out=out, bias=place.input(bias), scale_a=scales)
        for i, d in enumerate(outputs):
            d.check(2**i * left[i] @ weights[i] + old[i] + bias)

    call((5, 9, 12))
    forbid_checks(monkeypatch)
    call((5, 9, 12))
    call((7, 8, 11))


def test_a_plan_with_lists_is_warm_at_its_own_sizes_alone(place, monkeypatch):
    a, b, _ = factors(place, SHAPES)
    plan = gemmgen.plan(gemmgen.gemm_grouped, a, b)
    plan(a, b)
    with pytest.raises(ValueError, match="plan"):
        plan(*factors(place, [(10, 16, 24), *SHAPES[1:]])[:2])
    forbid_checks(monkeypatch)
    a, b, products = factors(place, SHAPES)
    check_all(place, plan(a, b), products)


@pytest.mark.parametrize("count", [2, 40])
def test_a_list_that_changes_in_place_is_seen(place, count):
    a, b, products = factors(place, [(8, 8, 8)] * count)
    out = [place.output((8, 8)).array for _ in a]
    call = partial(gemmgen.gemm_array, a, b, out=out)
    for _ in range(2):
        check_all(place, call(), products)
    a[-1] = place.input(2 * np.eye(8))
    place.check(call()[-1], 2 * place.get(b[-1]))
    wrong = {
        "has type": place.input(np.eye(8), place.other_dtype),
        "has shape": place.input(np.ones((8, 7))),
        "must be 2-D": place.input(np.ones(8)),
        "is a str": "a",
        "out overlaps a": out[0],
    }
    for message, a[-1] in wrong.items():
        with pytest.raises(gemmgen.Error, match=message):
            call()
    a.pop()
    with pytest.raises(ValueError, match="entries"):
        call()


def test_a_long_list_that_becomes_read_only_is_refused(host):
    a, b, _ = factors(host, [(8, 8, 8)] * 40)
    out = [host.output((8, 8)).array for _ in a]
    for _ in range(2):
        gemmgen.gemm_array(a, b, out=out)
    out[17].flags.writeable = False
    with pytest.raises(ValueError, match=r"out\[17\] is read-only"):
        gemmgen.gemm_array(a, b, out=out)


def test_a_list_that_is_read_in_parts_is_warm_and_is_seen_to_change(warm, monkeypatch):
    monkeypatch.setattr(readers, "_MOST_AT_ONCE", 17)
    a, b, products = factors(warm, SHAPES * 5)
    check_all(warm, gemmgen.gemm_grouped(a, b), products)
    with pytest.raises(gemmgen.Error, match="has type"):
        gemmgen.gemm_grouped(a, [*b[:-1], warm.input(np.ones((8, 24)), warm.other_dtype)])
    forbid_checks(monkeypatch)
    for shapes in (SHAPES * 5, SHAPES * 5, SHAPES[::-1] * 5):
        a, b, products = factors(warm, shapes)
        check_all(warm, gemmgen.gemm_grouped(a, b), products)


def test_no_array_is_kept(place):
    watchers = []
    for _ in range(3):
        a, b, _ = factors(place, SHAPES)
        watchers += map(weakref.ref, (*a, *b, *gemmgen.gemm_grouped(a, b)))
    del a, b
    gc.collect()
    assert not any(x() is not None for x in watchers)


def test_threads_that_share_a_stream_keep_their_own_tables(place):
    lists = [factors(place, SHAPES) for _ in range(4)]
    gemmgen.gemm_grouped(*lists[0][:2])
    results = [[] for _ in lists]

    def work(i):
        results[i] += [gemmgen.gemm_grouped(*lists[i][:2]) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(i,)) for i in range(len(lists))]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    for (_, _, products), own in zip(lists, results, strict=True):
        assert len(own) == 50
        for each in own:
            check_all(place, each, products)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_pytorch_keeps_beside_an_entrys_memory_is_seen(device):
    torch = pytest.importorskip("torch")
    a, b, out = ([torch.ones(8, 8, device=device) for _ in range(3)] for _ in range(3))
    for _ in range(3):
        gemmgen.gemm_array(a, b, out=out)
    assert [x._version for x in out] == [3] * 3
    assert gemmgen.gemm_array([*a[:2], torch._neg_view(a[2])], b, out=out)[2][0, 0] == -8
    b[1].requires_grad_()
    for _ in range(2):
        with torch.no_grad():
            gemmgen.gemm_array(a, b, out=out)
    with pytest.raises(ValueError, match="requires a gradient"):
        gemmgen.gemm_array(a, b, out=out)
    b[1].requires_grad_(False).untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no dense memory"):
        gemmgen.gemm_array(a, b, out=out)
    b[1] = torch.ones(8, 8, device="meta")
    with pytest.raises(gemmgen.Error, match="is on meta"):
        gemmgen.gemm_array(a, b, out=out)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [4, 500, 1000])
def test_tables_go_up_in_stream_order_and_never_wait(gpu, count):
    torch, stream = gpu.torch, gpu.torch.cuda.Stream()
    a = torch.arange(20.0, device="cuda").view(20, 1, 1, 1).expand(20, count, 8, 8).contiguous()
    out, eye = torch.zeros_like(a), [torch.eye(8, device="cuda")] * count
    steps = [(x.unbind(), y.unbind()) for x, y in zip(a, out, strict=True)]
    torch.cuda.synchronize()
    for _ in range(2):
        with torch.cuda.stream(stream):
            out.zero_()
            torch.cuda._sleep(2 * 10**9)
        for left, d in steps:
            gemmgen.gemm_array(left, eye, out=d, stream=stream)
        is_busy = not stream.query()
        stream.synchronize()
        assert torch.equal(out, a)
    assert is_busy


@pytest.mark.gpu
def test_a_warm_list_is_still_refused_in_a_capture(gpu):
    a, b, _ = factors(gpu, SHAPES)
    for _ in range(2):
        gemmgen.gemm_grouped(a, b)
    with gpu.torch.cuda.graph(gpu.torch.cuda.CUDAGraph()):
        a[0].zero_()
        with pytest.raises(ValueError, match="being captured"):
            gemmgen.gemm_grouped(a, b)


class Drawn:
    """Small calls of every layout, which often repeat a signature and now and then are wrong."""

    def __init__(self, seed, kind, count):
        self.random, self.kind, self.count = random.Random(seed), kind, count
        self.memory = np.zeros(2**18, np.float32)
        self.weights = gemmgen.Pointers.of([np.zeros((4, 4), np.float32) for _ in range(count)])

    def matrix(self, rows, columns, layout):
        rows += self.random.random() < 0.02 / self.count
        if self.random.random() < 0.1 / self.count:
            layout = self.random.choice(["padded", "transposed", "stepped", "repeated", "flipped"])
        strides = {
            "plain": (columns, 1),
            "padded": (16, 1),
            "transposed": (1, rows),
            "stepped": (2 * columns, 2),
            "repeated": (0, 1),
            "flipped": (-columns, 1),
        }[layout]
        self.start += 256 if self.random.random() > 0.1 / self.count else self.random.randrange(9)
        self.start = -(-self.start // 4) * 4 if self.random.random() < 0.9 else self.start
        window = self.memory[self.start :]
        return np.lib.stride_tricks.as_strided(window, (rows, columns), [4 * x for x in strides])

    def call(self):
        choice, kind, self.start = self.random.choice, self.kind, 1024
        pools = choice([[(0, 1, 3, 8), (4,), (4,)], [(4, 8)] * 3, [(1, 2, 5, 7), (2, 6), (0, 3)]])
        pools = [pools[0], (4,), (4,)] if kind == "pointers" else pools
        sizes = [[choice(x) for x in pools] for _ in range(self.count)]
        if kind == "made" and self.random.random() < 0.3:
            sizes[0] = [choice([104, 120]) for _ in "mnk"]
        layout, width = choice(["plain", "plain", "padded", "transposed"]), 1 + (kind == "gated")
        a = [self.matrix(m, k, layout) for m, _, k in sizes]
        b = [self.matrix(k, width * n, layout) for _, n, k in sizes]
        out = [self.matrix(m, n, layout) for m, n, _ in sizes]
        scales = [self.matrix(m, 1, "plain") for m, _, _ in sizes]
        bias = self.matrix(1, 4, "plain")[0]
        return {
            "made": ((a, b, None, None), {"bias": [x[0] if len(x) else bias for x in b]}),
            "gated": ((a, b, None, choice([out, None])), {"activation": "swiglu"}),
            "in place": ((a, b, choice([out, out, out[::-1]]), out), {"scale_a": scales}),
            "pointers": ((a, self.weights, None, out), {"bias": bias}),
        }[kind]


@pytest.mark.parametrize(("count", "short"), [(2, 2), (9, 0), (9, 9)])
@pytest.mark.parametrize("kind", ["made", "gated", "in place", "pointers"])
def test_a_warm_call_has_the_problem_or_the_error_of_a_full_one(kind, count, short, monkeypatch):
    names, seen, stand_in = ("a", "b", "c", "out"), [], Prepared(Kernel, {}, 0, 0)

    def in_full(given, options):
        call = bind("grouped", dict(zip(names, given, strict=True)), options)
        return call, None if call.problem.is_empty else stand_in

    def numbers(surveyor, survey, like, known, own=Surveyor.numbers):
        found = own(surveyor, survey, like, known)
        seen.append(surveyor.problem(like, *found))
        return found

    def outcome(function, *arguments):
        try:
            return function(*arguments), None
        except gemmgen.Error as error:
            return None, str(error)

    for module in (list_survey, list_overlap):
        monkeypatch.setattr(module, "_SHORT", short)
    monkeypatch.setattr(Surveyor, "numbers", numbers)
    monkeypatch.setattr(ListReplay, "_launch", lambda *arguments: None)
    monkeypatch.setattr(list_replay, "_MOST_SIZES", 0)
    replays = ListReplays(names, in_full, None, lambda *arguments: stand_in)
    drawn, compared, refused = Drawn(count, kind, count), 0, 0
    for _ in range(250):
        arguments = drawn.call()
        seen.clear()
        made, error = outcome(in_full, *arguments)
        assert outcome(replays.run, *arguments)[1] == error
        refused += error is not None
        if seen and made and made[1]:
            assert seen[-1] == made[0].problem
            compared += 1
    assert compared > 30
    assert refused > 10
