"""A class that cloudpickle carries whole is not changed when it comes back, by any call."""

import dataclasses
import enum
import pickle
import sys
import types

import numpy as np
import pytest
import ray
from ray import cloudpickle
from support import run_program

import obswire as ow
from obswire._ray import unpickling
from obswire._wire import native as wire
from obswire.queue import Queue

SCRIPT = """
scale = 1

class Base:
    subclasses = []

    def __init_subclass__(cls):
        Base.subclasses.append(cls)

class Scaled:
    version = 1

    def scale(self):
        return scale

class Phase(Scaled, enum.Enum):
    ONLY = 1

@dataclasses.dataclass
class Step(Base, Scaled):
    obs: object

class Odd(Scaled, Exception):
    pass
"""


class Script:
    """The classes of a script, which changes them after they have been pickled."""

    def __init__(self):
        self.names = {"__name__": "__main__", "dataclasses": dataclasses, "enum": enum}
        exec(SCRIPT, self.names)
        self.step, self.odd = self.names["Step"](np.ones(2)), self.names["Odd"]("odd")
        self.values = [self.step, self.odd, self.names["Phase"].ONLY]

    def change(self):
        self.names["scale"] = self.names["Scaled"].version = 2

    def assert_intact(self):
        assert [(value.version, value.scale()) for value in self.values] == [(2, 2)] * 3
        assert self.names["Base"].subclasses == [type(self.step)]


@pytest.fixture
def script():
    script = Script()
    yield script
    script.assert_intact()


def test_a_message(script):
    message = wire.encode(script.values)
    script.change()
    assert list(map(type, wire.decode(message))) == list(map(type, script.values))


def test_rays_own_unpickling_is_left_as_it_is():
    script = Script()
    pickled = cloudpickle.dumps(script.step)
    script.change()
    assert pickle.loads(pickled).version == 1


def test_a_class_whose_first_load_failed_is_whole_after_the_second(monkeypatch):
    source = "import sys, types, ray.cloudpickle\n"
    source += "needed = sys.modules['needed'] = types.ModuleType('needed')\n"
    source += "class Needy:\n module = needed\n"
    pickled = bytes.fromhex(run_program(source + "print(ray.cloudpickle.dumps(Needy).hex())"))
    with pytest.raises(ModuleNotFoundError):
        unpickling.loads(pickled)
    monkeypatch.setitem(sys.modules, "needed", types.ModuleType("needed"))
    assert unpickling.loads(pickled).module is sys.modules["needed"]


def test_a_latest_and_a_queue(cluster, script):
    queue, ref = Queue(), ray.put(script.values)
    with ow.Latest() as latest:
        latest.publish(script.values)
        script.change()
        queue.put(ref)
        assert type(latest.get()[1][1]) is type(queue.get()[1]) is type(script.odd)
    queue.shutdown()


def test_an_actor_handle(channel, script):
    actor = ray.remote(num_cpus=0)(script.names["Scaled"]).remote()
    script.change()
    channel.send(actor)
    assert channel.receive().value == actor


def test_a_services_error(cluster, script):
    with ow.Service() as service:
        pending = service.submit(1)
        groups = iter(service.requests(1))
        next(groups).fail(script.odd)
        script.change()
        with pytest.raises(ow.Unanswered) as caught:
            pending.result()
        assert type(caught.value.__cause__) is type(script.odd)


def test_a_shared_replay_and_its_checkpoint(cluster, script, tmp_path):
    with ow.SharedReplay(steps=4) as replay:
        replay.append(script.step)
        replay.flush()
        replay.save(tmp_path / "saved")
        script.change()
        assert type(replay.sample(1)) is type(script.step)
    with ow.SharedReplay.load(tmp_path / "saved") as replay:
        replay.append(script.step)
        assert type(replay.sample(1)) is type(script.step)
