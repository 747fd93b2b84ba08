"""The BLAS on the CPU, as CMake installs it."""

import ctypes
import os
import re
import shutil
import subprocess
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import gemmgen
from gemmgen.bundles.blas import building, selecting
from gemmgen.bundles.blas.variants import Variant
from gemmgen.cli import blas_bundle
from gemmgen.model.selection import Sizes
from gemmgen.targets.chip import chip_named
from tests.support import blas
from tests.support.blas import COL_MAJOR, ROW_MAJOR, Batch
from tests.support.c_bundle import BAD_ENUM, BAD_POINTER, BAD_SIZE, BAD_STRIDE, OVERLAP, cc, sources
from tests.support.programs import command, failure_of

ROOT = Path(__file__).parent.parent
# A plan is a compile, and the letters share all their C, so only d has the plans of both calls.
CALLS = [("d", "strided"), ("d", "grouped"), ("s", "strided"), ("c", "grouped"), ("z", "strided")]


def run(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def cmake(source, folder, *options):
    run("cmake", "-S", source, "-B", folder, *options)
    run("cmake", "--build", folder)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Each plan has only its general kernel, and the bundle is gone once it is installed."""
    if not shutil.which("cmake"):
        pytest.skip("CMake is not installed")
    folder = tmp_path_factory.mktemp("blas")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selecting, "MOST_KERNELS", 0)
        blas.keep_only(patch, lambda x: (x.letter, x.mode) in CALLS)
        blas.build(folder / "bundle", "sdcz", "cpu")
    assert gemmgen.load(folder / "bundle") == {}
    flags = "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_C_FLAGS=-Wall -Wextra -Wshadow -Werror"
    cmake(folder / "bundle", folder / "build", *flags)
    run("cmake", "--install", folder / "build", "--prefix", folder / "installed")
    for name in ("bundle", "build"):
        shutil.rmtree(folder / name)
    (archive,) = folder.glob("installed/*/libgemmgen_blas.a")
    shim = ROOT / "tests/programs/reference_shim.c"
    cc("-shared", "-fPIC", f"-I{folder}/installed/include", shim, archive, "-o", folder / "shim.so")
    return folder


@pytest.fixture
def library(installed):
    return ctypes.CDLL(installed / "shim.so")


def test_the_examples_build_against_it(installed, tmp_path):
    if not shutil.which("gfortran"):
        pytest.skip("gfortran is not installed")
    cmake(ROOT / "examples/blas", tmp_path, f"-DCMAKE_PREFIX_PATH={installed}/installed")
    # oneMKL prints these.
    assert run(tmp_path / "from_mkl").stdout == "strided: 7922370\ngroups: 44955563\n"
    assert run(tmp_path / "spectral").stdout == "both derivatives match\n"


def test_a_project_with_only_cxx_finds_it(installed, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(p CXX)\nfind_package(gemmgen REQUIRED)\n"
        "add_executable(p p.cc)\ntarget_link_libraries(p gemmgen::blas)\n"
    )
    (tmp_path / "p.cc").write_text(
        "#include <gemmgen_blas.h>\nint main() { float x[] = {2, 3, 0};"
        " gemmgen_sgemm_batch_strided(101, 111, 113, 1, 1, 1, 1, x, 1, 0, x + 1, 1, 0, 0, x + 2, 1,"
        " 0, 1); return x[2] != 6; }\n"
    )
    cmake(tmp_path, tmp_path / "build", f"-DCMAKE_PREFIX_PATH={installed}/installed")
    run(tmp_path / "build/p")


@pytest.mark.parametrize(("letter", "mode"), CALLS)
def test_the_reference_blas_passes_its_gemm(installed, letter, mode, tmp_path):
    """The shim makes a strided call for Fortran's interface, and a grouped one for CBLAS's."""
    program, settings = ("xblat3{}", "{}blat3.in") if mode == "strided" else ("x{}cblat3", "{}in3")
    places = [*map(Path, filter(None, [os.getenv("BLAS_TESTS")])), *Path("/usr/lib").glob("*/blas")]
    found = next((x for x in places if (x / "xblat3d").exists()), None)
    if not found:
        pytest.skip("Debian's libblas-test is not in $BLAS_TESTS")
    text = (found / settings.format(letter)).read_text()
    only_gemm = re.sub(r"(?im)^((cblas_)?[sdcz](sy|tr|he)\w+ +)T", r"\1F", text)
    environment = {"LD_PRELOAD": installed / "shim.so", "LD_LIBRARY_PATH": found}
    done = run(found / program.format(letter), input=only_gemm, cwd=tmp_path, env=environment)
    report = done.stdout + "".join(x.read_text() for x in tmp_path.glob("*.out"))
    counts = re.findall(r"(?i)gemm +PASSED THE .*COMPUTATIONAL TESTS \( *(\d+) CALLS", report)
    assert len(counts) == (2 if "cblat" in program else 1), report
    assert "PASSED THE TESTS OF ERROR-EXITS" in report
    assert "**" not in report
    assert int(done.stderr.split()[0]) > sum(map(int, counts)) > 10_000


@pytest.mark.parametrize("layout", [ROW_MAJOR, COL_MAJOR])
@pytest.mark.parametrize(("letter", "mode"), CALLS)
def test_batches_and_groups_of_every_transpose(host, library, letter, mode, layout):
    shapes = [(3, (70, 33, 90)), (40, (5, 9, 7)), (0, (4, 4, 4)), (2, (0, 3, 3)), (2, (6, 1, 0))]
    batches = [
        Batch.of(
            host, letter, a + b, *x, 1 + (a == b) * (1j if letter in "cz" else 1), beta, layout
        )
        for x, beta, a, b in product(shapes, (0, 2), "NTC", "NTC")
    ]
    if mode == "strided":
        assert {blas.strided(library, x, layout) for x in batches} == {0}
    else:
        assert blas.groups(library, batches, layout) == 0
    for batch in batches:
        batch.check()


def test_more_problems_than_a_launch_takes_and_a_shared_factor(host, library):
    batches = [Batch.of(host, "d", "NN", x, (2, 3, 2)) for x in (3000, 7000, 1)]
    shared = Batch.of(host, "d", "TN", 9, (70, 3, 70), shares_a=True)
    assert blas.groups(library, batches) == blas.strided(library, shared) == 0
    for batch in (*batches, shared):
        batch.check()


def test_what_blas_does_not_read_may_be_null(host, library):
    for shape, alpha in [((4, 5, 6), 0), ((4, 5, 0), 2)]:
        batch = Batch.of(host, "d", "NC", 3, shape, alpha)
        nulls = np.zeros(3, np.int64)
        for call in (
            partial(blas.strided, library, batch, a=None, b=None),
            partial(blas.groups, library, [batch], a=None, b=nulls),
        ):
            batch.c.reset()
            assert call() == 0
            batch.check()
    for batch in (
        Batch.of(host, "d", "NN", 3, (4, 5, 6), 0, 1),
        Batch.of(host, "d", "NN", 3, (4, 0, 6)),
    ):
        assert blas.strided(library, batch, a=None, b=None, c=None) == 0
        assert blas.groups(library, [batch], a=None, b=None, c=None) == 0


def test_a_refused_call_writes_nothing(host, library):
    first, batch = (Batch.of(host, "d", "TN", 2, (4, 5, 6), pad=0) for _ in range(2))
    changes = [({x: batch.ints[x] - 1}, BAD_STRIDE) for x in ("lda", "ldb", "ldc")]
    changes += [({x: -1}, BAD_SIZE) for x in ("m", "n", "k", "count")]
    for change, status in [*changes, ({"transb": 3}, BAD_ENUM), ({"transa": -111}, BAD_ENUM)]:
        assert blas.strided(library, batch, **change) == status
        last = {
            x: np.array([first.ints[x], y], np.int32) + 111 * ("trans" in x)
            for x, y in change.items()
        }
        assert blas.groups(library, [first, batch], **last) == status
    assert blas.strided(library, batch, 0) == blas.groups(library, [batch], 0) == BAD_ENUM
    for name in "abc":
        assert blas.strided(library, batch, **{name: None}) == BAD_POINTER
        table = np.array([*first.tables()["abc".index(name)], batch.starts()[2], 0])
        assert blas.groups(library, [first, batch], **{name: table}) == BAD_POINTER
    assert blas.strided(library, batch, stridec=19) == BAD_STRIDE
    assert blas.strided(library, batch, stridec=4, ldc=7) == BAD_STRIDE
    for name, elements in [("a", 39), ("a", -47), ("b", 39), ("b", -59)]:
        assert blas.strided(library, batch, **{name: batch.starts()[2] + 8 * elements}) == OVERLAP
    first.c.check_untouched()
    batch.c.check_untouched()


def test_exact_shapes_and_large_tiles(host, tmp_path, monkeypatch):
    """Only for one pair of transposes. A mark in the source names the kernel that ran."""
    blas.keep_only(monkeypatch, lambda x: x.transposes == "NT")
    folder = blas.build(tmp_path / "bundle", "d", "cpu", ["3x3x2", "1x1x4"])
    source = (folder / "bundle_cpu.c").read_text()
    configs = dict(
        x[::-1] for x in re.findall(r"/\* (\S+) \*/\nstatic int (gg_kernel_\d+)_fit", source)
    )
    marked = re.sub(
        r"(static int (gg_kernel_\d+)_fit.*)",
        lambda x: f'{x[1]} tried = "{configs[x[2]]}";',
        source,
    )
    (folder / "bundle_cpu.c").write_text(f"const char *tried;\n{marked}")
    cc("-O0", "-shared", "-fPIC", *sources(folder, host), "-o", tmp_path / "blas.so")
    library = ctypes.CDLL(tmp_path / "blas.so")
    for count, shape, pad, layout, is_exact in [
        (50, (3, 3, 2), 0, COL_MAJOR, True),
        (1, (3, 3, 2), 2, ROW_MAJOR, True),
        (50, (1, 1, 4), 3, COL_MAJOR, True),
        (50, (3, 2, 2), 0, COL_MAJOR, False),
        (5, (600, 700, 300), 0, COL_MAJOR, False),
    ]:
        batch = Batch.of(
            host, "d", "NT" if layout == COL_MAJOR else "TN", count, shape, layout=layout, pad=pad
        )
        for call in (partial(blas.strided, library, batch), partial(blas.groups, library, [batch])):
            batch.c.reset()
            assert call(layout) == 0
            batch.check()
            config = ctypes.c_char_p.in_dll(library, "tried").value.decode()
            assert ("tiny" in config) == is_exact, (shape, config)
    assert int(re.findall(r"\d+", config)[0]) >= 128


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_80"])
def test_a_shape_is_held_for_each_layout_and_few_kernels_serve_the_rest(target, monkeypatch):
    blas.keep_only(monkeypatch, lambda x: x.transposes == "TN")
    wanted = {x.variant: x for x in building.wanted_on(chip_named(target), "d", [(5, 9, 7)], None)}
    own = wanted[Variant("d", "strided", "TN")]
    shapes = [(5, 9, 7), *[(9, 5, 7)] * target.startswith("x86")]
    first = own.routing.route(Sizes(10**5, 5, 9, 7)).kernels[: len(shapes)]
    assert [own.kernels[x][1] for x in first] == shapes
    assert all(tuple(x.config.tile) == y for x, y in own.kernels if y)
    assert (
        max(sum(not y for _, y in x.kernels) for x in wanted.values()) <= selecting.MOST_KERNELS + 1
    )


@pytest.mark.parametrize(
    ("letters", "shapes", "flags", "targets", "message"),
    [
        ("dq", [], {}, ["cpu"], "--blas is 'q'"),
        ("dh", [], {}, ["cpu"], "--blas h needs a GPU"),
        ("h", [], {}, ["cpu", "sm_80"], "--blas h has no function for"),
        ("d", ["8x8"], {}, ["cpu"], "--shape is '8x8'"),
        ("d", ["8x0x8"], {}, ["cpu"], "--shape is '8x0x8'"),
        ("d", [], {"trans_a": "T"}, ["cpu"], "--transA has no meaning with --blas"),
    ],
)
def test_wrong_flags_write_nothing(letters, shapes, flags, targets, message, tmp_path):
    with pytest.raises(gemmgen.Error, match=message):
        blas_bundle.build(letters, shapes, flags, targets, tmp_path / "bundle")
    assert not list(tmp_path.iterdir())


def test_the_command_takes_lists(tmp_path):
    line = "build --blas s d --shape 2x2x2 4x4 --target cpu -o"
    assert "--shape is '4x4'" in failure_of(command(line, tmp_path / "bundle"))
