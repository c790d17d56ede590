import threading

import pytest

import obswire as ow
import obswire.queue
from manual.blocks import run, with_block


@with_block("service", "import gymnasium")
def test_central_inference(block, cluster):
    pytest.importorskip("gymnasium")
    assert run(block)["requests"].value.shape[1:] == (4,)


@with_block("service", "policy.submit")
def test_submitting(block, cluster):
    class Env(list):
        def reset(self):
            return 0, {}

    def step(env, action):
        env.append(action)
        return action

    def serve():
        for requests in policy.requests(8):
            requests.reply(requests.value + 1)

    with ow.Service() as policy:
        (server := threading.Thread(target=serve)).start()
        names = run(block, policy=policy, envs=[Env(), Env()], step=step, steps=3)
        policy.close()
        server.join()
    assert names["envs"] == [[1, 2, 3]] * 2
