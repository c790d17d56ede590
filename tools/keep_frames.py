"""A learner keeps 10,000 MsPacman frames, about 1 GB, that reach it through a 100 MiB store.

    python tools/keep_frames.py           # through a channel
    python tools/keep_frames.py --plain   # through ray.get

With --plain the kept frames pin the store, so Ray maps fallback memory: on Linux that is files on
disk, and on Windows it kills the raylet. The exit status is 0 if every frame arrived and is intact
and the raylet is alive. Needs `pip install '.[demo]'`.
"""

import argparse
import sys
import zlib
from pathlib import Path

import ale_py
import gymnasium
import ray

import obswire as ow
from obswire._ray.offline import offline_environment

STORE_SIZE = 100 * 2**20
ROLLOUT = 50  # frames for each call to the actor, without a channel


@ray.remote
class Player:
    def __init__(self):
        gymnasium.register_envs(ale_py)
        self.env = gymnasium.make("ALE/MsPacman-v5")
        self.env.action_space.seed(0)
        self.env.reset(seed=0)

    def step(self):
        frame, _, terminated, truncated, _ = self.env.step(self.env.action_space.sample())
        if terminated or truncated:
            self.env.reset()
        return frame, zlib.crc32(frame)

    def steps(self, count):
        return [self.step() for _ in range(count)]

    def send_steps(self, channel, count):
        for _ in range(count):
            channel.send(self.step())


def through_ray(player, count):
    for start in range(0, count, ROLLOUT):
        yield from ray.get(player.steps.remote(min(ROLLOUT, count - start)))


def through_channel(player, count):
    with ow.Channel() as channel:
        channel.close_after([player.send_steps.remote(channel, count)])
        for batch in channel:
            yield batch.value


def raylet_last_words(session):
    """The line in which the raylet said why it died, if it did."""
    log = Path(session, "logs", "raylet.out").read_text(errors="replace")
    return next((line for line in log.splitlines() if "() failed" in line), None)


def learn(transport, count):
    """Keep every frame, say how it went, and return whether all is well."""
    context = ray.init("local", num_cpus=1, object_store_memory=STORE_SIZE, include_dashboard=False)
    kept = []
    try:
        for step in transport(Player.remote(), count):
            kept.append(step)
            if len(kept) % 1000 == 0:
                print(f"{len(kept):,} frames", flush=True)
        ray.get(ray.put("Only a live raylet answers this."))
    except (ray.exceptions.RayError, OSError) as error:
        cause = raylet_last_words(context.address_info["session_dir"]) or error
        print(f"Ray failed after {len(kept):,} frames: {cause}")
        return False
    intact = sum(zlib.crc32(frame) == checksum for frame, checksum in kept)
    print(f"Kept {len(kept):,} frames, {intact:,} of them intact, and the raylet is alive.")
    return intact == count


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--plain", action="store_true", help="use Ray without obswire")
    parser.add_argument("--frames", type=int, default=10_000, help="how many frames to keep")
    options = parser.parse_args()
    with offline_environment():
        try:
            return learn(through_ray if options.plain else through_channel, options.frames)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
