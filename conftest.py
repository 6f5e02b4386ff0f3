"""What all tests and doctests share: a seed, and the backend that they run on."""

import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import tinyq as tq
from tests import stand_in_cupy
from tinyq.backend import using_backend

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=("numpy", "cupy", "stand-in"),
        default="numpy",
        help="where tensors live: cupy needs a GPU, and stand-in imitates one",
    )


def pytest_collection_modifyitems(config, items):
    for item in items:
        if isinstance(item, pytest.DoctestItem):
            item.add_marker("host")
        if config.option.backend != "numpy" and item.get_closest_marker("host"):
            item.add_marker(pytest.mark.skip(reason="runs on the numpy backend alone"))


@pytest.fixture(autouse=True)
def _seeded_on_the_chosen_backend(request, monkeypatch, doctest_namespace):
    doctest_namespace.update(tq=tq, np=np)
    tq.manual_seed(0)
    chosen = request.config.option.backend
    if chosen == "stand-in":
        monkeypatch.setitem(sys.modules, "cupy", stand_in_cupy.module)
    with using_backend("numpy" if chosen == "numpy" else "cupy"):
        yield
