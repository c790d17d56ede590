"""Two actors play MsPacman and stream every step to a learner, which keeps the newest."""

import gymnasium as gym
import ray

import obswire as ow


@ray.remote
class Actor:
    def run(self, channel, steps):
        env = gym.make("ale_py:ALE/MsPacman-v5")
        obs, _ = env.reset()
        for _ in range(steps):
            action = env.action_space.sample()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            channel.send({"obs": obs, "action": action, "reward": reward, "next_obs": next_obs})
            obs = env.reset()[0] if terminated or truncated else next_obs


def main():
    actors = [Actor.remote() for _ in range(2)]
    replay = ow.ReplayBuffer(max_bytes="100MiB", next_of={"next_obs": "obs"})
    with ow.Channel() as channel:
        channel.close_after([actor.run.remote(channel, 1000) for actor in actors])
        for step, batch in enumerate(channel, 1):  # each batch is a view of shared memory
            replay.append(batch.value)
            if step % 500 == 0:
                sample = replay.sample(32)  # what a gradient step would take
                print(f"step {step}: sampled {sample['obs'].shape} from {replay}")


if __name__ == "__main__":
    ray.init("local", object_store_memory=100 * 2**20)
    main()
