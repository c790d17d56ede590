"""Turn the results of a benchmark run into the tables and the chart of docs/benchmarks.md."""

import argparse
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import chart
from results import OBSWIRE, YARDSTICKS, Results, is_rival
from targets import targets

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
CHART = PAGE.with_suffix(".svg")
BEGIN, END = "<!-- results: written by bench/report.py -->", "<!-- end of results -->"


@dataclass(frozen=True)
class Table:
    """A row for each peer, and a column for each case named `prefix/...` or for each figure."""

    title: str
    prefix: str
    unit: str = "µs a message"
    figures: tuple[str, ...] = ("seconds",)
    scale: float = 1e6

    def columns(self, results):
        """The figures by column and peer."""
        return {
            figure if len(self.figures) > 1 else case.partition("/")[2]: {
                peer: value * self.scale for peer, value in results.figures(case, figure).items()
            }
            for case in results.cases(self.prefix)
            for figure in self.figures
        }


TABLES = (
    Table("Vector environments", "envs", "µs an environment step"),
    Table("Environments of uneven speed", "uneven_envs", "µs an environment step"),
    Table("Central inference", "inference", "µs an environment step"),
    Table("A lone call", "lone_call", "µs"),
    Table("RLlib", "rllib", "ms an environment step", scale=1e3),
    Table("One byte read", "one_byte"),
    Table("Every byte read", "every_byte"),
    Table("CPU time, one byte read", "one_byte", figures=("cpu_seconds",)),
    Table("CPU time, every byte read", "every_byte", figures=("cpu_seconds",)),
    Table("Round trip of a step", "round_trip", "µs", ("p50", "p99")),
    Table("Number of senders", "senders", "µs a step"),
    Table("Peak memory", "memory", "MiB", ("peak_bytes",), 2**-20),
    Table("Making a channel", "create", "ms", scale=1e3),
    Table("A timeout in a task", "timeout", "µs a call"),
    Table("Users' classes", "classes", "µs a step"),
    Table("`receive_stacked(256)`", "stacked"),
    Table("`stack`", "stack", "µs an item"),
    Table("`concat`", "concat", "µs an item"),
    Table("`receive_stacked` with `optional`", "optional"),
    Table("`Sequences`", "sequences"),
    Table("`to_torch`", "to_torch", "µs a call"),
    Table("Sending with `reserve()`", "reserve"),
    Table("From another node", "remote"),
    Table("Over a 1 Gbit/s link", "link"),
    Table("Encoding and decoding", "codec"),
    Table("Encoding alone", "encode"),
    Table("Number of leaves", "leaves"),
    Table("Weights to eight actors", "latest", "µs an update"),
    Table("`Queue`", "queue", "µs an item"),
    Table("`ReplayBuffer`", "replay", "µs a call"),
    Table("Prioritized draw and update", "prioritized", "µs a call"),
    Table("Prioritized draw and update of 256, by size", "replay_size", "µs a call"),
    Table("Replay of Atari steps", "atari_replay", "µs a call"),
    Table("`SharedReplay`", "shared_replay", "µs an insert or a draw"),
    Table("Replay with `optional`", "replay_optional", "µs a call"),
    Table("Saving a replay", "replay_saving", "ms", scale=1e3),
)


def number(value):
    """Three significant digits, with no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:#.3g}"


def markdown(header, rows, text_columns=1):
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def describe_machine(results):
    machine, cpu = results.machine, results.machine["cpu"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["packages"].items())
    return (
        f"Measured on {results.date}: {cpu.get('brand_raw', machine['machine'])}, "
        f"{cpu['count']} CPUs, {machine['memory'] / 2**30:.0f} GiB, {machine['system']}.\n"
        f"Python {machine['python_version']}, {versions}."
    )


def describe_comparisons(runs):
    """A row for each comparison, with its median in each run. It is met only if met in all."""
    by_name = defaultdict(list)
    for row in (row for run in runs for row in run):
        by_name[row["what"], row["against"], row["goal"]].append(row)
    rows = []
    for (what, against, goal), found in by_name.items():
        medians = [row["median"] for row in found]
        least, most = min(row["least"] for row in found), max(row["most"] for row in found)
        verdict = f"{goal:.3g}x" + ("" if min(medians) >= goal else ", **missed**")
        spread = f"{number(least)}-{number(most)}"
        over_best = number(min(row["over_best"] for row in found))
        rows.append((what, against, ", ".join(map(number, medians)), spread, over_best, verdict))
    header = ("obswire's speed on", "over", "median", "all rounds", "over its best round", "goal")
    return markdown(header, rows, 2)


def describe_targets(results):
    ran = [target for target in targets(results) if target.ratio is not None]
    missed = [target for target in ran if target.ratio < target.goal]
    rows = [(t.what, t.against, f"{number(t.ratio)}x", f"{t.goal:.3g}x") for t in missed]
    table = markdown(("missed", "over", "measured", "goal"), rows, 2)
    return f"{len(ran) - len(missed)} of the {len(ran)} in `bench/targets.py` were met.\n\n{table}"


def describe_losses(results):
    rows = []
    for table in TABLES:
        for column, figures in table.columns(results).items():
            ours = figures.get(OBSWIRE, 0)
            ahead = sorted((v, peer) for peer, v in figures.items() if is_rival(peer) and v < ours)
            if ahead:
                peers = "; ".join(f"{peer} {number(value)}" for value, peer in ahead)
                rows.append((table.title, column, table.unit, peers, number(ours)))
    header = ("table", "column", "unit", "peers ahead", OBSWIRE)
    return markdown(header, rows, 4) if rows else "No peer was ahead in this run."


def describe_table(table, columns):
    def cell(figures, peer):
        if peer not in figures:
            return ""
        best = all(
            figures[peer] <= value for other, value in figures.items() if other not in YARDSTICKS
        )
        return (
            f"**{number(figures[peer])}**"
            if best and peer not in YARDSTICKS
            else number(figures[peer])
        )

    peers = dict.fromkeys(peer for figures in columns.values() for peer in figures)
    ordered = sorted(peers, key=lambda peer: not peer.startswith(OBSWIRE))
    rows = [(peer, *(cell(figures, peer) for figures in columns.values())) for peer in ordered]
    return markdown((table.unit, *columns), rows)


def report(results, runs):
    """All that goes between the markers, as Markdown."""
    parts = [
        describe_machine(results),
        f"![Messages a second for obswire and its peers]({CHART.name})",
        *(["### Side by side", describe_comparisons(runs)] if runs else []),
        "### Other targets",
        describe_targets(results),
        "### Where obswire loses",
        describe_losses(results),
    ]
    for table in TABLES:
        if columns := table.columns(results):
            parts += [f"### {table.title}", describe_table(table, columns)]
    return "\n\n".join(parts)


def write(results, runs):
    """Replace the results in the page, and the chart."""
    page = PAGE.read_text(encoding="utf-8")
    before, after = page[: page.index(BEGIN)], page[page.index(END) :]
    chart.draw(results, CHART)
    PAGE.write_text(f"{before}{BEGIN}\n\n{report(results, runs)}\n\n{after}", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", nargs="+", help="the files that `pytest --benchmark-json` wrote")
    parser.add_argument(
        "--alternating", nargs="+", default=[], type=Path, help="those that alternate.py wrote"
    )
    parser.add_argument("--write", action="store_true", help="update the docs instead of printing")
    args = parser.parse_args()
    try:
        results = Results(*args.json)
        runs = [json.loads(path.read_text(encoding="utf-8")) for path in args.alternating]
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"{args.json} is not the result of `pytest bench --benchmark-json`: {error!r}")
    if not args.write:
        print(report(results, runs))
    elif results.machine["quick"]:
        parser.error("these times are from a --quick run and mean nothing; run without --quick")
    else:
        write(results, runs)


if __name__ == "__main__":
    main()
