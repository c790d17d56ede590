"""Each test here runs on a simulated device, and on CUDA where there is a GPU."""

from functools import partial

import pytest
import ray
from support import start_shared_ray


class Host:
    """A process that has the device."""

    def __init__(self, device):
        self._device = device
        if device == "sim":
            from devices import simulated

            simulated.install()

    def run(self, function, *args):
        return function(self._device, *args)


@pytest.fixture(scope="package", params=["sim", "cuda"])
def host(request):
    torch, device = pytest.importorskip("torch"), request.param
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    if device == "sim" and torch.__version__ < "2.13":
        pytest.skip("the simulated device needs torch 2.13")
    start_shared_ray()
    actor = ray.remote(num_cpus=0, num_gpus=int(device == "cuda"))(Host).remote(device)
    yield device, actor
    ray.kill(actor)


@pytest.fixture
def on_device(host, cluster):
    """Calls `function(device, *args)` in the process that has the device, and gives its result."""
    return partial(lambda actor, *call: ray.get(actor.run.remote(*call)), host[1])


@pytest.fixture
def on_simulated(host, on_device):
    if host[0] != "sim":
        pytest.skip("it looks into the simulated device")
    return on_device
