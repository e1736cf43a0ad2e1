"""Kills the broker, the coordinator and the agents at random moments, and compares the model with an unbroken run's.

python -m benchmarks.lan.kills [--engine amqtt|mosquitto] [--kills 20] [--seed 0]
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.lan.support import Lab
from lowtide.testbed.broker import ENGINES

_ROUNDS_PER_KILL = 5
_SPARE_ROUNDS = 15  # so that the run is still going at the last kill


def run_with_kills(folder: Path, engine: str, kills: int, seed: int, devices: int = 3) -> Counter[str]:
    """Returns how often each party was killed. If the run ends before the last kill, a longer one is tried."""
    rounds = kills * _ROUNDS_PER_KILL + _SPARE_ROUNDS
    while (killed := _attempt(folder / str(rounds), engine, kills, seed, devices, rounds)) is None:
        rounds *= 4
    return killed


def _attempt(folder: Path, engine: str, kills: int, seed: int, devices: int, rounds: int) -> Counter[str] | None:
    rng, killed = random.Random(seed), Counter[str]()
    with Lab(folder, engine, devices, {"rounds": rounds, "selection.per_round": max(1, devices - 1)}) as lab:
        lab.start()
        roles = [("broker", "coordinator", "agent")[n % 3] for n in range(kills)]
        rng.shuffle(roles)
        for number, role in enumerate(roles):
            if number % 4 != 3:  # every fourth lands while the last victim is still starting
                lab.wait_for_rounds(min(lab.rounds() + 1, rounds))
            time.sleep(rng.uniform(0, 0.1))
            if lab.rounds() == rounds:
                return None
            victim = rng.choice(lab.devices) if role == "agent" else role
            lab.kill(victim)
            lab.start(victim)
            killed[victim] += 1
        lab.check_against_replay(lab.finish())
    return killed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=ENGINES, action="append")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for engine in arguments.engine or ENGINES:
        with tempfile.TemporaryDirectory() as scratch:
            killed = run_with_kills(Path(scratch), engine, arguments.kills, arguments.seed)
        print(f"{engine}: the model of an unbroken run, after SIGKILL to {dict(sorted(killed.items()))}", flush=True)
