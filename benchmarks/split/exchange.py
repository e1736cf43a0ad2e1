"""What an exchange adds to each batch, over TLS on loopback, with the broker, coordinator and agent as processes.

Usage: python -m benchmarks.split.exchange
"""

import os
import sys
import tempfile
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

import numpy as np
import psutil

from benchmarks.lan.support import DEVICE, Lab
from lowtide.config.experiment_file import load_experiment
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_core.runtime.policy import REPLAY

LIMIT_MS = 5.0
BATCHES, SETTLING = 3000, 200
MODEL = """
import os, struct, time
from torch import nn

class Stamp(nn.Module):
    def forward(self, inputs):
        if self.training:
            with open(os.environ["STAMPS"], "ab") as file:
                file.write(struct.pack("d", time.perf_counter()))
        return inputs

def build():
    return nn.Sequential(nn.Sequential(Stamp(), nn.Flatten(), nn.Linear(784, 64), nn.ReLU()), nn.Linear(64, 10))
"""
SETTING = {"rounds": 1, "data.samples_per_device": 1000, "training.epochs": BATCHES // 100, "training.device": "cpu"}


def intervals_ms(stamps):
    return 1e3 * np.diff(np.fromfile(stamps))[SETTLING:]


def unsplit(folder, model):
    os.environ["STAMPS"] = str(stamps := folder / "unsplit.stamps")
    settings = SETTING | {"model.name": model, "fleet.devices": 1}
    settings |= {"selection.strategy": "round-robin", "selection.per_round": 1}
    run_experiment(load_experiment(None, settings), REPLAY, folder / "unsplit", Observer(), 1)
    return np.median(intervals_ms(stamps))


def split(folder, model, engine):
    """The intervals between batches, and all three processes' CPU time for each."""
    folder.mkdir()
    os.environ["STAMPS"] = str(stamps := folder / "stamps")
    stamps.touch()
    settings = SETTING | {"model.name": model, "mode": "split", "split.cut": 1}
    with Lab(folder, engine, 1, settings, device=DEVICE | {"model": model, "share_activations": True}) as lab:
        lab.start()

        def cpu_s_at(batch):
            lab.wait_until(lambda: stamps.stat().st_size >= 8 * batch)
            parents = [psutil.Process(process.pid) for process in lab.processes.values()]
            processes = [*parents, *(child for parent in parents for child in parent.children())]
            return np.array([sum(sum(process.cpu_times()[:2]) for process in processes), stamps.stat().st_size / 8])

        first = cpu_s_at(SETTLING)
        cpu_s, batches = cpu_s_at(BATCHES - SETTLING) - first
        lab.finish()
    return intervals_ms(stamps), 1e3 * cpu_s / batches


def main():
    added = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "stamped.py").write_text(MODEL)
        model = f"{folder / 'stamped.py'}:build"
        whole_ms = unsplit(folder, model)
        print(f"Unsplit, a batch takes {whole_ms:.2f} ms. Split, it sends 2,600 bytes and gets 2,560 back.")
        print("| Broker | Added, median ms | Added, 90th percentile | CPU ms, all processes | Load average |")
        for engine in ("amqtt", "mosquitto"):
            intervals, cpu_ms = split(folder / engine, model, engine)
            median, slow = np.percentile(intervals, [50, 90]) - whole_ms
            print(f"| {engine} | {median:.2f} | {slow:.2f} | {cpu_ms:.2f} | {psutil.getloadavg()[0]:.1f} |", flush=True)
            added.append(median)
    if max(added) >= LIMIT_MS:
        sys.exit(f"An exchange adds {LIMIT_MS:g} ms or more.")


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    main()
