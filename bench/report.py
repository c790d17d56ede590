"""Turn the results of alternate.py into the tables of docs/benchmarks.md."""

import argparse
import contextlib
import datetime
import json
import platform
import re
import subprocess
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from statistics import median

import psutil
from harness import BENCH, CORES

PAGE = BENCH.parent / "docs" / "benchmarks.md"
# What lies between `<!-- table NAME -->` and `<!-- end -->` is written from the results. A table
# that is marked "apart" takes a run of its own, so alternate.py leaves it out unless it is asked.
_BLOCK = re.compile(r"(<!-- (?:table )?(\w+)( apart)? -->\n).*?(<!-- end -->)", re.S)
_PACKAGES = "ray numpy torch gymnasium stable-baselines3 pufferlib-core ale-py iceoryx2"
_PACKAGES += " faster-fifo cpprb torchrl"


@dataclass(frozen=True)
class Figure:
    """An entry's median time, and for each round its time over that of the case's first entry."""

    peer: str
    setting: str
    seconds: float
    ratios: list[float]


def figures(result):
    """The first entry's figure, and then the others'."""
    entries = result["entries"]
    for entry in entries:
        pairs = zip(entry["rounds"], entries[0]["rounds"], strict=False)
        ratios = [theirs / ours for theirs, ours in pairs]
        yield Figure(entry["peer"], entry["setting"], median(entry["rounds"]), ratios)


def best_figures(result):
    """Each peer at its fastest setting, among those that were not given up."""
    by_peer = {}
    for figure in figures(result):
        by_peer.setdefault(figure.peer, []).append(figure)
    return {
        peer: min(tried, key=lambda figure: (-len(figure.ratios), median(figure.ratios)))
        for peer, tried in by_peer.items()
    }


def number(value, digits=3):
    """So many significant digits, with no exponent."""
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if rounded >= 10 ** (digits - 1) else f"{rounded:#.{digits}g}"


def duration(seconds):
    return f"{number(seconds * 1e6)} µs" if seconds < 1e-3 else f"{number(seconds * 1e3)} ms"


def as_text(result):
    """A case for the terminal, with every setting and the range of its rounds."""
    lines = [f"{result['table']}/{result['case']}"]
    for index, figure in enumerate(figures(result)):
        name, ratios = ", ".join(filter(None, [figure.peer, figure.setting])), figure.ratios
        spread = f"{number(median(ratios)):>7}x  ({number(min(ratios))} to {number(max(ratios))})"
        lines.append(f"    {name:<50}{duration(figure.seconds):>10}{spread if index else ''}")
    return "\n".join(lines)


def _cell(by_peer, peer):
    if (figure := by_peer.get(peer)) is None:
        return ""
    if peer == next(iter(by_peer)):
        return duration(figure.seconds)
    ratio = f"{number(median(figure.ratios), 2)}x"
    if min(figure.ratios) <= 1 <= max(figure.ratios):
        ratio = f"≈{ratio}"
    elif max(figure.ratios) < 1:
        ratio = f"**{ratio}**"
    return f"{ratio} ({figure.setting})" if figure.setting else ratio


def as_table(results):
    """The cases of one table, as Markdown. Cases or peers, whichever are more, are the rows."""
    cases = {result["case"]: best_figures(result) for result in results}
    peers = list(dict.fromkeys(peer for by_peer in cases.values() for peer in by_peer))
    rows = [["", *peers]]
    rows += [[name, *(_cell(by_peer, peer) for peer in peers)] for name, by_peer in cases.items()]
    if len(peers) > len(cases):
        rows = list(zip(*rows, strict=True))
    rule = ["---", *["--:"] * (len(rows[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))


def describe_run():
    """The date, the revision, the machine and the peers' versions, in a sentence or two."""
    cpu, revision, versions = platform.machine(), "unknown", []
    with contextlib.suppress(OSError, TypeError):
        cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "rev-parse", "--short", "HEAD"]
        revision = subprocess.check_output(command, cwd=BENCH, text=True).strip()
    for package in _PACKAGES.split():
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return (
        f"Measured on {datetime.date.today()} at revision `{revision}`: {cpu}, {CORES} CPUs, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}.\n"
        f"Python {platform.python_version()}, {', '.join(versions)}."
    )


def tables_on_page():
    blocks = _BLOCK.finditer(PAGE.read_text(encoding="utf-8"))
    return {block[2] for block in blocks if not block[3]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", nargs="+", type=Path, help="a later file's cases replace earlier")
    parser.add_argument("--write", action="store_true", help="update the page instead of printing")
    args = parser.parse_args()
    runs = [json.loads(path.read_text(encoding="utf-8")) for path in args.json]
    tables = {}
    for result in (result for run in runs for result in run["cases"]):
        tables.setdefault(result["table"], {})[result["case"]] = result
    texts = {"run": runs[0]["run"]}
    texts |= {name: as_table(cases.values()) for name, cases in tables.items()}
    if not args.write:
        print("\n\n".join(f"{name}\n\n{text}" for name, text in texts.items()))
        return
    if not all(run["for_page"] for run in runs):
        parser.error("results from --quick or --against are not for the page")

    def fill(block):
        return f"{block[1]}\n{texts[block[2]]}\n\n{block[4]}" if block[2] in texts else block[0]

    PAGE.write_text(_BLOCK.sub(fill, PAGE.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    main()
