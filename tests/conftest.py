import os
import shutil
import tempfile

import pytest

from gemmgen.runtime.cuda_driver import card, card_count
from tests.support.places import Card, Host


def pytest_configure(config):
    # One cache for the run, which its workers and their children inherit.
    if "GEMMGEN_CACHE_DIR" not in os.environ:
        folder = os.environ["GEMMGEN_CACHE_DIR"] = tempfile.mkdtemp(prefix="gemmgen-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (card_count() and card(0).capability == (9, 0)):
        pytest.skip("no Hopper card")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    return Host() if request.param == "cpu" else Card()


@pytest.fixture
def host():
    return Host()


@pytest.fixture
def gpu():
    return Card()
