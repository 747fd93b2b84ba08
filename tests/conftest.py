import gc
import os
import shutil

import pytest
from hypothesis import HealthCheck, Phase, settings

from gemmgen import cache
from gemmgen.calls import lookup
from gemmgen.compiler import client
from gemmgen.runtime.cards import present_cards
from tests.support import kept
from tests.support.compiler import keep_binaries, run_forked
from tests.support.places import Card, Host

# Every step of shrinking would cost a compile. So would every new draw, which only "long" makes.
for profile, examples in {"long": 12, "quick": 3}.items():
    settings.register_profile(
        profile,
        max_examples=examples,
        database=None,
        derandomize=profile == "quick",
        deadline=None,
        phases=[Phase.generate],
        print_blob=False,
        suppress_health_check=list(HealthCheck),
    )
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--lanes-target", help="The only chip that the lane runner plays.")


def pytest_configure(config):
    # Scripts, and all tests on a card, start the compiler as users do.
    if not present_cards():
        client._run = run_forked
    # Workers, and their children, inherit the environment.
    if not hasattr(config, "workerinput"):
        folder = os.environ.setdefault(kept.FOLDER, str(config.rootpath / ".kept"))
        os.environ["GEMMGEN_CACHE_DIR"] = f"{folder}/cache"
        # Where Python is told to leave the tree alone, every script would compile all its imports.
        if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
            os.environ["PYTHONPYCACHEPREFIX"] = f"{folder}/bytecode"
        # The references' idle threads would spin on the cores that other workers compile on.
        os.environ.update(OPENBLAS_THREAD_TIMEOUT="4", OMP_WAIT_POLICY="passive")
        os.makedirs(folder, exist_ok=True)
        shutil.rmtree(f"{folder}/cache/tuning", ignore_errors=True)
        kept.drop_the_unused()
        keep_binaries()


def pytest_collection_finish():
    # Each full collection would walk all of PyTorch and transformers.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not present_cards():
        pytest.skip("no card")


GPU = pytest.param("gpu", marks=pytest.mark.gpu)


@pytest.fixture(params=["host", GPU])
def place(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["lanes", GPU])
def card(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["host", "lanes", GPU])
def anywhere(request):
    """For tests small enough to run lane by lane."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["lanes", GPU])
def hopper(request):
    """The lane runner as an H100, and a real one."""
    place = request.getfixturevalue(request.param)
    if request.param == "lanes":
        place.target = "sm_90a"
    if place.architecture != "sm_90":
        pytest.skip("not a Hopper card")
    return place


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """PyTorch's."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


@pytest.fixture
def no_scripts(monkeypatch):
    """For tests that watch plain calls, which a script repeats on stand-ins and then leaves out."""
    for name in ("learn", "replayed"):
        monkeypatch.setattr(f"gemmgen.torch.warm.routines.Routine.{name}", lambda *arguments: None)


@pytest.fixture
def lanes(monkeypatch, pytestconfig):
    pytest.importorskip("llvmlite")
    from tests.support.lanes.place import Lanes

    return Lanes(monkeypatch, pytestconfig.getoption("lanes_target"))


@pytest.fixture
def host():
    return Host()


@pytest.fixture
def gpu():
    return Card()


@pytest.fixture(autouse=True)
def no_earlier_plans():
    """A plan over ranges serves ordinary calls for as long as its process lives."""
    yield
    if lookup._planned:
        lookup._planned.clear()
        lookup.forget_choices()


@pytest.fixture
def no_bundles(monkeypatch):
    monkeypatch.setattr(lookup, "_bundles", {})
    yield
    lookup.forget_choices()


@pytest.fixture
def uninstall(monkeypatch, tmp_path):
    def uninstall():
        monkeypatch.setattr(client, "_is_installed", lambda: False)
        monkeypatch.setattr(cache, "_kernels", {})
        monkeypatch.setenv("GEMMGEN_CACHE_DIR", str(tmp_path / "empty"))

    return uninstall
