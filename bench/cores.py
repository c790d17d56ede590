"""Plot steps a second against cores, for RayVectorEnv and its peers on this machine.

    python bench/cores.py                                    32 HalfCheetah with a policy
    python bench/cores.py 'stepping/8 Pong' --cores 1 2 4    any case of alternate.py

For each number of cores it runs alternate.py, confined to so many. Only Linux can confine it, so
on other systems there is one point, for all cores.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
import report
from harness import BENCH, CORES, CPUS


def measure(pattern, cores, rounds):
    """The results of alternate.py on so many cores."""
    confine = (lambda: os.sched_setaffinity(0, CPUS[:cores])) if CPUS else None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        options = ["-k", pattern, "--rounds", str(rounds), "--json", path]
        command = [sys.executable, BENCH / "alternate.py", *options]
        ended = subprocess.run(command, preexec_fn=confine, check=False)
        if not path.exists():  # a peer that fails only lacks its point
            sys.exit(ended.returncode)
        return json.loads(path.read_text(encoding="utf-8"))["cases"]


def plot(rates, counts, path):
    figure, panels = plt.subplots(
        len(rates), squeeze=False, figsize=(8, 4 * len(rates)), layout="constrained"
    )
    for (panel,), (case, by_peer) in zip(panels, rates.items(), strict=True):
        for peer, by_cores in by_peer.items():
            panel.plot(by_cores.keys(), by_cores.values(), "o-", label=peer.replace("`", ""))
        panel.set_xscale("log", base=2)
        panel.set_xticks(counts, counts)
        panel.set(title=case, xlabel="cores", ylabel="steps a second", ylim=(0, None))
        panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    doubling = sorted({2**power for power in range(CORES.bit_length())} | {CORES})
    parser.add_argument("pattern", nargs="?", default="training/32 HalfCheetah", help="as for -k")
    parser.add_argument("--cores", type=int, nargs="+", default=doubling if CPUS else [CORES])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("cores.svg"))
    args = parser.parse_args()
    fewest, counts = 1 if CPUS else CORES, sorted(set(args.cores))
    if not fewest <= counts[0] <= counts[-1] <= CORES:
        parser.error(f"--cores must be from {fewest} to {CORES} here")

    rates = defaultdict(lambda: defaultdict(dict))
    for cores in counts:
        print(f"On {cores} of {CORES} cores", flush=True)
        for result in measure(args.pattern, cores, args.rounds):
            for peer, figure in report.best_figures(result).items():
                rates[f"{result['table']}/{result['case']}"][peer][cores] = 1 / figure.seconds
    plot(rates, counts, args.out)
    print(f"Wrote {args.out}")


if __name__ == "__main__":
    main()
