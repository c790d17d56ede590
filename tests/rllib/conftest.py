"""These tests need torch, and an RLlib that `accelerate` was tested with."""

import importlib.util

import pytest
from support import RAY_VERSION

_HAS_PACKAGES = all(map(importlib.util.find_spec, ("torch", "gymnasium", "tree")))
collect_ignore_glob = [] if _HAS_PACKAGES and RAY_VERSION >= (2, 59) else ["test_*.py"]


@pytest.fixture(autouse=True)
def one_thread():
    """For models this small, torch's threads only wait for each other."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def build(cluster):
    """Builds algorithms, and stops them when the test ends."""
    built = []

    def build(config):
        built.append(config.build_algo())
        return built[-1]

    yield build
    for algo in built:
        algo.stop()
