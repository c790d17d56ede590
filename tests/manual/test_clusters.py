import ray

from manual.blocks import run, with_block


@with_block("clusters", "near=")
def test_a_channel_near_its_learner(block, cluster):
    class Learner:
        def learn(self, channel):
            return channel.receive().zero_copy

    names = run(block, Learner=ray.remote(Learner))
    with names["channel"] as channel:
        channel.send(1)
        assert ray.get(names["learner"].learn.remote(channel))
