"""Real workers, which begin afresh where the product would kill one and start another."""

import contextlib

import pytest
import ray

from obswire.envs import _group
from obswire.envs._worker import EnvWorker


@ray.remote(num_cpus=0)
class ReusableWorker(EnvWorker):
    def __init__(self):
        pass

    def renew(self, envs):
        super().__init__(envs)


class Lender:
    """Stands in for the actor class."""

    def __init__(self):
        self._idle, self._busy = [], []

    def options(self, **_):
        return self

    def remote(self, envs):
        actor = self._idle.pop() if self._idle else ReusableWorker.remote()
        actor.renew.remote(envs)
        self._busy.append(actor)
        return actor

    def _take_back(self, actor):
        self._busy.remove(actor)
        with contextlib.suppress(ray.exceptions.RayActorError):  # a test may have killed it
            ray.get(actor.__ray_ready__.remote(), timeout=30)
            self._idle.append(actor)

    @contextlib.contextmanager
    def lending(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_group, "_Actor", self)
            patch.setattr(_group, "exit_normally", lambda workers, deadline: None)
            patch.setattr(ray, "kill", self._take_back)
            yield

    def dismiss(self):
        self._idle.clear()
        self._busy.clear()
