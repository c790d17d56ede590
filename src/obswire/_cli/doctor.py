"""`obswire doctor`: measure this machine and a running cluster, and say what to fix."""

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import re
import socket
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from obswire import _ray
from obswire._cli import diagnosis
from obswire._cli.diagnosis import Finding
from obswire._errors import CapacityError
from obswire._keepers.pool import live_channels
from obswire._memory import sizing
from obswire._memory.admission import measure_node
from obswire._memory.facts import Machine, NodeFacts, StoreFacts
from obswire._memory.machine import measure_machine
from obswire._stats.stats import Stats
from obswire._units import exact_size, format_size, parse_size

_CONNECT_TIMEOUT = 5.0
_ANSWER_TIMEOUT = 60.0  # a node may have to start a worker first


@dataclass(frozen=True)
class Headroom:
    """What fits in a store: one channel of `safe_capacity`, or `trials` of `trial_size` each."""

    safe_capacity: int
    trial_size: int
    trials: int


@dataclass(frozen=True)
class NodeReport:
    """One node of the cluster."""

    host: str
    facts: NodeFacts
    room: Headroom


@dataclass
class DoctorReport:
    """All that the doctor prints. `room` is that of a new store of `safe_store_size`."""

    machine: Machine
    safe_store_size: int | None = None
    room: Headroom | None = None
    cluster: str | None = None
    nodes: dict[str, NodeReport] = field(default_factory=dict)
    channels: dict[str, Stats] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument(
        "--address",
        help="the cluster to examine, as HOST:PORT or ray://HOST:PORT, or `local` for none "
        "(default: $RAY_ADDRESS, else the Ray that runs on this machine)",
    )
    parser.add_argument(
        "--trial-size",
        type=_trial_size,
        metavar="SIZE",
        help="count the trials that fit if each has a channel of this capacity, such as 256MiB "
        "(default: a default channel at its fullest)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(args: argparse.Namespace) -> int:
    """Print the report. The status is 1 if `--address` names a cluster that was not reached."""
    report = examine(args.address, args.trial_size)
    if args.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    else:
        print("\n\n".join(_sections(report)))
    return int(args.address not in (None, "local") and report.cluster is None)


def examine(address: str | None, trial_size: int | None) -> DoctorReport:
    """Measure this machine, and a cluster if there is one. This never starts a Ray."""
    report = DoctorReport(measure_machine())
    report.findings += diagnosis.of_machine(report.machine)
    with contextlib.suppress(CapacityError):  # a finding says so
        report.safe_store_size = sizing.store_size(report.machine)
    try:
        with _joined(address or os.environ.get("RAY_ADDRESS") or "auto") as report.cluster:
            if report.cluster:
                _examine_nodes(report, trial_size)
                report.channels = live_channels()
                for name, stats in report.channels.items():
                    report.findings += diagnosis.of_channel(name, stats)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        report.findings.append(
            Finding(
                f"The cluster could not be examined: {_last_line(error)}",
                "pass the `--address` of a running cluster, from one of its nodes",
            )
        )
    if report.safe_store_size:
        planned = NodeFacts(report.machine, StoreFacts(report.safe_store_size))
        report.room = _room(planned, trial_size)
        if not report.nodes:
            report.findings += diagnosis.of_trial(planned, report.room.trial_size)
    return report


def _trial_size(text: str) -> int:
    try:
        size = parse_size(text, "SIZE")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if size < sizing.MIN_CAPACITY:
        least = exact_size(sizing.MIN_CAPACITY)
        raise argparse.ArgumentTypeError(f"a channel takes at least {least}, not {size:,}")
    return size


@contextlib.contextmanager
def _joined(address: str) -> Iterator[str | None]:
    """Be a driver of a cluster that already runs, and yield its address; None if there is none."""
    if ray.is_initialized():
        yield "ray://" if _ray.is_client() else ray.get_runtime_context().gcs_address
        return
    found = _ray.running_clusters() if address == "auto" else [address]
    if len(found) > 1:
        raise ConnectionError(f"several run on this machine, at {', '.join(found)}")
    if not found or address == "local":  # `ray.init` would start a new one
        yield None
        return
    _knock(found[0])
    ray.init(found[0], logging_level=logging.ERROR, log_to_driver=False)
    try:
        yield found[0]
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Fail now if nothing listens at `address`. `ray.init` would go on trying for minutes."""
    match = re.fullmatch(r"(?:ray://)?\[?([^/\]]+)\]?:(\d{1,5})", address)
    if match is None or int(match[2]) > 65535:
        raise ValueError(f"{address!r} is neither HOST:PORT nor ray://HOST:PORT")
    try:
        socket.create_connection((match[1], int(match[2])), _CONNECT_TIMEOUT).close()
    except OSError as error:
        raise ConnectionError(f"nothing answers at {address} ({error})") from None


def _examine_nodes(report: DoctorReport, trial_size: int | None) -> None:
    measure = ray.remote(num_cpus=0, max_retries=0)(measure_node)
    hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes() if node["Alive"]}
    answers = [
        measure.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, False)).remote()
        for node in hosts
    ]
    ray.wait(answers, num_returns=len(answers), timeout=_ANSWER_TIMEOUT)
    for (node_id, host), answer in zip(hosts.items(), answers, strict=True):
        try:
            node = ray.get(answer, timeout=1)
        except ray.exceptions.RayError as error:
            fix = "install the same obswire on that node, and see that Ray can start workers there"
            findings = [Finding(f"It could not be measured: {_last_line(error)}", fix)]
        else:
            room = _room(node, trial_size)
            report.nodes[node_id] = NodeReport(host, node, room)
            findings = [*diagnosis.of_node(node), *diagnosis.of_trial(node, room.trial_size)]
        title = _node_title(node_id, host)
        report.findings += [Finding(f"{title}: {f.problem}", f.fix) for f in findings]


def _room(node: NodeFacts, trial_size: int | None) -> Headroom:
    size = trial_size or sizing.default_capacity(node.store.size)
    return Headroom(sizing.safe_capacity(node), size, sizing.channels_that_fit(node, size))


def _last_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[-1].rstrip(".")


def _sections(report: DoctorReport) -> Iterator[str]:
    yield _table(f"This machine ({report.machine.platform})", _machine_rows(report.machine))
    if report.safe_store_size and report.room:
        size = ("safe store size", exact_size(report.safe_store_size))
        yield _table("A new Ray on this machine", [size, *_room_rows(report.room)])
    yield f"Cluster at {report.cluster}" if report.cluster else "No running Ray was examined."
    for node_id, node in report.nodes.items():
        yield _table(_node_title(node_id, node.host), _node_rows(node))
    for name, stats in report.channels.items():
        yield f"{stats.kind.title()} {name}\n{textwrap.indent(str(stats), '  ')}"
    for finding in report.findings:
        yield f"{_paragraph('Problem:', finding.problem)}\n{_paragraph('Fix:', finding.fix)}"
    if not report.findings:
        yield "No problems found."


def _machine_rows(machine: Machine) -> Iterator[tuple[str, str]]:
    spaces = {
        "memory": machine.memory,
        "container limit": machine.cgroup,
        "/dev/shm": machine.shm,
        "commit limit": machine.commit,
    }
    for label, space in spaces.items():
        if space:
            yield label, f"{format_size(space.free)} free of {format_size(space.total)}"
    if machine.platform == "darwin":
        yield "Ray's store cap", format_size(sizing.MAX_STORE_ON_MACOS)
    yield "mapping unit", format_size(machine.granularity)


def _node_rows(node: NodeReport) -> Iterator[tuple[str, str]]:
    facts, store = node.facts, node.facts.store
    yield from _machine_rows(facts.machine)
    yield "object store", format_size(store.size) + (f" in {store.folder}" if store.folder else "")
    yield "in use", f"{format_size(store.used)}, of which views pin {format_size(store.pinned)}"
    share = sizing.channels_share(store.size)
    yield "channels take", f"{format_size(sizing.taken(facts))} of their {format_size(share)}"
    for arena in facts.arenas:
        size = format_size(arena.capacity + arena.in_flight)
        yield f"  {arena.name}", f"{size}, mapped by processes {list(arena.holders)}"
    yield from _room_rows(node.room)


def _room_rows(room: Headroom) -> Iterator[tuple[str, str]]:
    yield "safe capacity", exact_size(room.safe_capacity)
    yield "trials that fit", f"{room.trials} of {format_size(room.trial_size)} each"


def _node_title(node_id: str, host: str) -> str:
    return f"NodeFacts {node_id[:8]} ({host})"


def _paragraph(label: str, text: str) -> str:
    """Wrap `text`, but never inside a `command` that the reader will want to copy."""
    glued = re.sub(r"`.*?`", lambda code: code[0].replace(" ", "\0"), f"{label:>8} {text}.")
    lines = textwrap.fill(glued, 100, subsequent_indent=" " * 9, break_on_hyphens=False)
    return lines.replace("\0", " ")


def _table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join([title, *(f"  {label:<16} {value}" for label, value in rows)])
