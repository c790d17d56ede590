"""examples/ppo.py."""

import re
import runpy
from pathlib import Path

import pytest

pytest.importorskip("torch")
EXAMPLE = Path(__file__).parents[2] / "examples" / "ppo.py"


@pytest.fixture
def ppo(lent, capsys):
    main = runpy.run_path(EXAMPLE)["main"]

    def run(options):
        """The last mean return, and the digest of the weights."""
        main(options.split())
        printed = capsys.readouterr().out
        return re.findall(r"return (\S+)", printed)[-1], re.search(r"weights (\w+)", printed)[1]

    return run


def test_the_weights_depend_on_the_seed_and_not_on_the_vector_env(ppo):
    brief = "--envs 3 --length 32 --steps 192"
    assert ppo(f"{brief} --vector ray") == ppo(f"{brief} --vector sync")
    assert ppo(f"{brief} --vector sync") != ppo(f"{brief} --vector sync --seed 2")


def test_a_run_with_the_collector_repeats(ppo):
    brief = "--vector collector --env Pendulum-v1 --envs 3 --length 70 --steps 630"
    first = ppo(brief)
    assert first == ppo(brief) and float(first[0]) < 0


@pytest.mark.exhaustive
def test_it_solves_cartpole_with_the_collector(ppo):
    assert float(ppo("--vector collector")[0]) >= 475


@pytest.mark.exhaustive
def test_it_solves_cartpole_with_the_weights_that_sync_gives(ppo):
    mean_return, weights = ppo("--vector ray")
    assert float(mean_return) >= 475 and weights == ppo("--vector sync")[1]


@pytest.mark.exhaustive
def test_pong(ppo):
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")
    brief = "--env ALE/Pong-v5 --envs 2 --length 32 --steps 128"
    assert ppo(f"{brief} --vector ray") == ppo(f"{brief} --vector sync")
