"""Which facts make a finding, and that each names its fix."""

import re
from dataclasses import replace

import pytest
from machines import LINUX, MACOS, WINDOWS, free

from obswire._cli import diagnosis
from obswire._memory.facts import ArenaEntry, NodeFacts, StoreFacts
from obswire._memory.sizing import GiB, MiB

STORE = StoreFacts(GiB, folder="/dev/shm")


def assert_found(findings, patterns):
    texts = [f"{finding.problem}: {finding.fix}" for finding in findings]
    for text, pattern in zip(texts, patterns, strict=True):
        assert re.search(pattern, text), text


@pytest.mark.parametrize(
    ("machine", "patterns"),
    [
        (LINUX, []),
        (WINDOWS, []),
        (MACOS, []),
        (replace(LINUX, shm=free(64 * MiB)), ["64.0 MiB.*on disk.*--shm-size"]),
        (replace(LINUX, shm=free(1000 * MiB)), ["store to 900.0 MiB.*--shm-size"]),
        (replace(LINUX, cgroup=free(2 * GiB)), ["2.0 GiB of the container.*--memory"]),
        (replace(LINUX, cgroup=free(GiB), shm=free(0)), ["--memory", "--shm-size"]),
        (replace(WINDOWS, commit=free(GiB)), ["1.0 GiB of the Windows commit.*page file"]),
        (replace(MACOS, memory=free(MiB)), ["too little to start Ray.*add memory"]),
    ],
)
def test_findings_about_a_machine(machine, patterns):
    assert_found(diagnosis.of_machine(machine), patterns)


@pytest.mark.parametrize(
    ("node", "patterns"),
    [
        (NodeFacts(LINUX, replace(STORE, used=GiB), (ArenaEntry("a", MiB, keeper=7),)), []),
        (NodeFacts(LINUX, replace(STORE, folder="/tmp")), ["file in /tmp.*--shm-size"]),
        (NodeFacts(replace(LINUX, shm=free(MiB)), STORE), ["grow by 1.0 GiB.*--shm-size"]),
        (NodeFacts(replace(LINUX, shm=free(MiB)), replace(STORE, resident=GiB)), []),
        (NodeFacts(replace(LINUX, cgroup=free(MiB)), STORE), ["container.*object_store_memory"]),
        (
            NodeFacts(WINDOWS, StoreFacts(GiB, pinned=900 * MiB)),
            ["pin 900.0 MiB.*1450 or 1455.*ray.get"],
        ),
        (
            NodeFacts(MACOS, StoreFacts(GiB, used=3 * GiB)),
            ["2.0 GiB is in Ray's fallback memory: copy"],
        ),
        (
            NodeFacts(LINUX, STORE, (ArenaEntry("a", MiB, holders=(7,)),)),
            [r"a is gone.*\[7\].*copy"],
        ),
    ],
)
def test_findings_about_a_node(node, patterns):
    assert_found(diagnosis.of_node(node), patterns)


@pytest.mark.parametrize(
    ("capacity", "patterns"),
    [(600 * MiB, []), (GiB, ["1.0 GiB does not fit in the 614.4 MiB.*object_store_memory"])],
)
def test_findings_about_a_trial(capacity, patterns):
    assert_found(diagnosis.of_trial(NodeFacts(LINUX, STORE), capacity), patterns)
