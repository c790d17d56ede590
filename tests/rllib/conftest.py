"""These tests need torch, and the RLlib that `accelerate` is written for."""

import importlib.util

import pytest
from support import RAY_VERSION

_HAS_PACKAGES = all(map(importlib.util.find_spec, ("torch", "gymnasium", "tree")))
collect_ignore_glob = [] if _HAS_PACKAGES and RAY_VERSION >= (2, 61) else ["test_*.py"]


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
