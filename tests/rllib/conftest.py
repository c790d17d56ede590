"""These tests need torch, and the RLlib that `accelerate` is written for."""

import importlib.util

import pytest
import ray

_HAS_PACKAGES = all(map(importlib.util.find_spec, ("torch", "gymnasium", "tree")))
_IS_RECENT = tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 61)
collect_ignore_glob = [] if _HAS_PACKAGES and _IS_RECENT else ["test_*.py"]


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
