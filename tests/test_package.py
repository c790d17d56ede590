"""What `import obswire` gives, and what it leaves alone."""

import inspect
import re

import pytest
from support import run_program

import obswire as ow
import obswire.queue

# Programs rely on every one of these, so a name may be added here but never removed.
EXPORTED = """
    Batch Broken CapacityError Channel Closed Draw Empty Full Latest NStep ObswireError ProcessStats
    Released ReplayBuffer ReplayStats SharedReplay
    RetentionWarning Sequences Service ShapeError Slot Stats TooLarge
    Unanswered
    concat from_arrow prefetch safe_capacity safe_store_size stack to_arrow to_torch wait
""".split()  # noqa: SIM905


def test_the_exported_names():
    public = {name for name in vars(ow) if not name.startswith("_")} - {"envs", "queue", "rllib"}
    assert sorted(public) == sorted(ow.__all__) == sorted(EXPORTED)
    assert obswire.queue.__all__ == ["Empty", "Full", "Queue"]


@pytest.mark.parametrize("name", EXPORTED)
def test_each_class_and_function_has_an_example(name):
    exported = getattr(ow, name)
    is_error = isinstance(exported, type) and issubclass(exported, Exception)
    assert is_error or re.search(r">>> |Example", inspect.getdoc(exported))


def test_importing_changes_nothing_in_ray_and_loads_nothing_optional():
    run_program("""
        import sys
        import numpy, ray._private.worker, ray.cloudpickle

        def state():
            return ray._private.worker.disconnect, dict(ray.cloudpickle.CloudPickler.dispatch)

        before = state()
        import obswire, obswire.queue

        obswire.ReplayBuffer(steps=2).append({"obs": 1.0})
        assert state() == before
        assert not {"torch", "tensordict", "gymnasium", "ray.rllib"} & sys.modules.keys()
    """)
