"""Consensus on real processes, with the coordinator killed in mid-run and started again only at the end.

python -m benchmarks.lan.consensus
"""

import tempfile
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

from benchmarks.lan.support import Lab, check

ROUNDS = 60


def main(folder: Path) -> str:
    settings = {"mode": "cfa", "rounds": ROUNDS, "model.name": "lenet", "selection.per_round": 2}
    with Lab(folder, "amqtt", 4, settings) as lab:
        lab.start()
        lab.wait_for_rounds(3)
        lab.kill("coordinator")
        del lab.processes["coordinator"]
        committed = lab.rounds()
        check(committed < ROUNDS / 2, "the coordinator was killed too late to show anything")
        lab.wait_until(lambda: all(f"Ran round {ROUNDS} from" in lab.log(name) for name in lab.devices[2:]))
        lab.start("coordinator")
        lab.check_against_replay(lab.finish())
    return f"The devices ran rounds {committed} to {ROUNDS - 1} alone, and ended with the model of a replay."


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    with tempfile.TemporaryDirectory() as scratch:
        print(main(Path(scratch)))
