"""What real Atari steps take in a replay buffer, by the growth of the process's memory.

    python bench/replay_memory.py FOLDER

The first run records the games in FOLDER, which takes some minutes for each. The figures do not
depend on the machine's speed or load.
"""

import argparse
import multiprocessing
from pathlib import Path

import numpy as np
import psutil
from atari_steps import play_back, record

import obswire as ow

FRAME_BYTES = 84 * 84
FRAMES = {"obs": 0, "next_obs": 0}
WAYS = {
    "next_of": {"next_of": {"next_obs": "obs"}},
    "frames": {"frames": FRAMES},
    "frames, compress": {"frames": FRAMES, "compress": True},
}


def measure(path, options):
    """Fill a buffer that has priorities and links, and describe what a step takes."""
    before = psutil.Process().memory_info().rss
    replay = ow.ReplayBuffer(alpha=0.6, order=("episode", "t"), seed=0, **options)
    for steps in play_back(path):
        replay.extend(steps)
    each = (psutil.Process().memory_info().rss - before) / len(replay)
    check(replay, path)
    return (
        f"{len(replay):,} steps of {each:,.0f} B ({each / FRAME_BYTES:.3f} frames); "
        f"nbytes says {replay.nbytes / len(replay):,.0f} B"
    )


def check(replay, path):
    """Fail unless the steps of a draw are, byte for byte, those that were played."""
    drawn, first, checked = replay.draw(2000), 0, 0
    for steps in play_back(path):
        rows = np.flatnonzero((drawn.ids >= first) & (drawn.ids < first + len(steps["t"])))
        for key, played in steps.items():
            assert np.array_equal(drawn.value[key][rows], played[drawn.ids[rows] - first]), key
        first, checked = first + len(steps["t"]), checked + len(rows)
    assert checked == len(drawn.ids)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--games", nargs="+", default=["pong", "breakout", "ms_pacman"])
    parser.add_argument("--ways", nargs="+", default=list(WAYS)[1:], choices=WAYS)
    parser.add_argument("--steps", type=int, default=300_000, help="to play in each game")
    parser.add_argument("--max-bytes", help="limit the buffer by this, and not by --steps")
    args = parser.parse_args()
    limit = {"max_bytes": args.max_bytes} if args.max_bytes else {"steps": args.steps}
    args.folder.mkdir(exist_ok=True)
    for game in args.games:
        path = args.folder / f"{game}-{args.steps}"
        if not path.exists():
            record(game, args.steps, path)
        for way in args.ways:
            # A new process has no freed memory that would hide some of the growth.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(
                    f"{game}, {way}: {pool.apply(measure, (path, WAYS[way] | limit))}", flush=True
                )


if __name__ == "__main__":
    main()
