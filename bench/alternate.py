"""Time obswire and its peers in short alternating rounds, so that a drifting machine affects all.

    python bench/alternate.py --json results.json         the tables of docs/benchmarks.md
    python bench/alternate.py -k 'forms|streams/step'     entries whose names match; see --list
    python bench/alternate.py --against ../old -k replay  obswire beside another checkout of it

Each entry runs in a process of its own, with its own Ray if it needs one. While one has its round,
the processes of the others are suspended, so that one which spins when idle costs the rest nothing.
"""

import argparse
import collections
import contextlib
import dataclasses
import json
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import report
from harness import CORES, all_cases
from side import Side, SideError

ROUNDS = 7
# A setting is given up once another of the same peer was this much faster in two rounds of two.
HOPELESS = 1.5


@dataclasses.dataclass
class Player:
    """An entry in a side, and the seconds for an operation in each of its rounds."""

    id: str
    peer: str
    setting: str
    side: Side
    rounds: list[float] = dataclasses.field(default_factory=list)


class Match:
    """Runs cases. Those of one table share their sides, since a Ray is slow to start.

    The next table gets new ones, or the memory that each side has ever used would add up.
    """

    def __init__(self, rounds, quick):
        self._rounds, self._quick = rounds, quick
        self._sides, self._table = collections.defaultdict(list), None
        self.failures = []

    def play(self, case, contestants):
        """The result of one case, for pairs of an entry and the source of its obswire."""
        if case.table != self._table:
            self.close()
        self._table, players, taken = case.table, [], collections.Counter()
        for entry, source in contestants:
            sides = self._sides[kind := (entry.ray, source)]
            if taken[kind] == len(sides):
                sides.append(Side(source))
            peer = str(source) if source else entry.peer
            players.append(Player(case.id(entry), peer, entry.setting, sides[taken[kind]]))
            taken[kind] += 1
        self._ask_all(players, lambda player: ("open", player.id))
        self._alternate(players)
        self._ask_all(players, lambda _: ("close",))
        for sides in self._sides.values():
            sides[:] = [side for side in sides if side.alive]
        timed = [p for p in players if p.side.alive] if players[0].side.alive else []
        entries = [{"peer": p.peer, "setting": p.setting, "rounds": p.rounds} for p in timed]
        return {"table": case.table, "case": case.name, "entries": entries}

    def close(self):
        with ThreadPoolExecutor() as pool:
            list(pool.map(Side.close, self._all_sides()))
        self._sides.clear()

    def _all_sides(self):
        return [side for sides in self._sides.values() for side in sides if side.alive]

    def _ask_all(self, players, request):
        """As many at once as there are cores. A Ray that starts among more may time out."""

        def ask(player):
            with self._noting_failure(player):
                player.side.ask(*request(player))

        with ThreadPoolExecutor(CORES) as pool:
            list(pool.map(ask, _alive(players)))

    def _alternate(self, players):
        for side in self._all_sides():
            side.suspend()
        for player in [] if self._quick else _alive(players):
            with self._noting_failure(player):
                player.side.play("warm up")
        for number in range(self._rounds):
            if number == 2:
                players = [p for p in _alive(players) if not _is_hopeless(p, _alive(players))]
            for player in _alive(players):
                with self._noting_failure(player):
                    player.rounds.append(player.side.play("round"))
        for side in self._all_sides():
            side.resume()

    @contextlib.contextmanager
    def _noting_failure(self, player):
        try:
            yield
        except SideError as error:
            self.failures.append(player.id)
            print(f"{player.id} failed:\n{error}", file=sys.stderr, flush=True)


def _alive(players):
    return [player for player in players if player.side.alive]


def _is_hopeless(player, players):
    return any(
        all(
            mine > HOPELESS * theirs
            for mine, theirs in zip(player.rounds, other.rounds, strict=True)
        )
        for other in players
        if other.peer == player.peer
    )


def choose(pattern, source):
    """Yield each case to run, with its contestants. The page's tables are the default."""
    tables = report.tables_on_page()
    for case in all_cases():
        if pattern is None:
            chosen = case.entries if case.table in tables else []
        else:
            chosen = [entry for entry in case.entries if re.search(pattern, case.id(entry))]
        for entry in chosen:
            if entry.missing:
                print(f"{case.id(entry)} needs {', '.join(entry.missing)}", file=sys.stderr)
        chosen, first = [entry for entry in chosen if not entry.missing], case.entries[0]
        if source:
            yield from ((case, [(e, None), (e, source)]) for e in chosen if e.ours)
        elif chosen and not first.missing:
            yield case, [(entry, None) for entry in [first, *(e for e in chosen if e is not first)]]


def checkout(path):
    """The folder that holds the package, in a checkout whose extensions are built in place."""
    for folder in (Path(path, "src"), Path(path)):
        if (folder / "obswire" / "__init__.py").exists():
            return folder.resolve()
    raise argparse.ArgumentTypeError(f"{path} is no checkout of obswire")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", metavar="REGEX", help="entries to run; '' is all, on the page or not")
    parser.add_argument("--list", action="store_true", help="print their names, and run nothing")
    parser.add_argument("--against", type=checkout, metavar="CHECKOUT", help="built in place")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--quick", action="store_true", help="only check that they run")
    parser.add_argument("--json", type=Path, help="where to save the results, for report.py")
    args = parser.parse_args()
    chosen = list(choose(args.k, args.against))
    if not chosen:
        parser.error("no entry that can run was chosen; `-k '' --list` names them all")
    if args.list:
        names = (case.id(entry) for case, contestants in chosen for entry, _ in contestants)
        print(*dict.fromkeys(names), sep="\n")
        return

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no side stays suspended
    results = {"run": report.describe_run(), "for_page": not (args.quick or args.against)}
    results["cases"], start = [], time.monotonic()
    with contextlib.closing(Match(1 if args.quick else args.rounds, args.quick)) as match:
        for case, contestants in chosen:
            results["cases"].append(result := match.play(case, contestants))
            print(f"[{time.monotonic() - start:.0f} s] {report.as_text(result)}", flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    if match.failures:
        sys.exit("\n    ".join(["These failed:", *match.failures]))


if __name__ == "__main__":
    main()
