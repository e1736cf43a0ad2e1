"""Checks on a machine with a GPU that training and the server's half run on it, and give the unsplit model.

Usage: python -m benchmarks.split.gpu
"""

import os
import tempfile
import time
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from benchmarks.lan.support import DEVICE, Lab, check
from lowtide.config.experiment_file import load_experiment
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_core.runtime.policy import POLICIES

TOLERANCE = 1e-4
SETTING = {
    "rounds": 2,
    "data.samples_per_device": 64,
    "training.epochs": 1,
    "training.batch_size": 32,
    "training.learning_rate": 0.001,
    "selection.strategy": "round-robin",
    "selection.per_round": 2,
    "fleet.devices": 2,
}
# Its blocks fail unless they train where their process should, so a live run's children are checked too.
INSISTENT = """
import os
from torch import nn

class Insist(nn.Module):
    def forward(self, inputs):
        assert not self.training or inputs.is_cuda == (os.environ.get("CUDA_VISIBLE_DEVICES") != ""), inputs.device
        return inputs

def build():
    head = nn.Sequential(Insist(), nn.Conv2d(1, 8, 5, stride=3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout())
    return nn.Sequential(head, nn.Sequential(Insist(), nn.Flatten(), nn.Dropout(), nn.Linear(512, 10)))
"""


def train(settings, kind="replay"):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "run"
        summary = run_experiment(load_experiment(None, SETTING | settings), POLICIES[kind], out, Observer(), 1)
        check(not summary.flagged_rounds, f"rounds went short with {settings}")
        return safetensors.numpy.load_file(out / "model.safetensors")


def compare(label, weights, whole):
    difference = max(np.abs(weights[name] - whole[name]).max() for name in whole)
    print(f"{label}: the largest difference from the unsplit replay is {difference:.1g}", flush=True)
    check(difference <= TOLERANCE, "the models differ")


def main():
    check(torch.cuda.is_available(), "torch finds no GPU")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "insistent.py").write_text(INSISTENT)
        insistent = {"model.name": f"{folder}/insistent.py:build"}
        split, whole = insistent | {"mode": "split", "split.cut": 1}, train(insistent)
        compare("fa-d, run", train(insistent, "run"), whole)
        compare("split, replay", train(split), whole)
        compare("split, run", train(split, "run"), whole)
        device = DEVICE | {"model": insistent["model.name"], "share_activations": True}
        with Lab(Path(folder), "amqtt", 2, SETTING | split, device=device) as lab:
            lab.start("broker", "coordinator")
            for name in lab.devices:
                lab.commands[name] = ("env", "CUDA_VISIBLE_DEVICES=", *lab.commands[name])
            lab.start(*lab.devices)
            print(f"Devices on the CPU and the server on the GPU: {lab.finish()['status']}", flush=True)
    for model, cuts in (("cnn", 3), ("resnet18", 7), ("vgg11", 6)):
        whole = train({"model.name": model})
        for cut in range(1, cuts + 1):
            compare(f"{model}, cut {cut}", train({"model.name": model, "mode": "split", "split.cut": cut}), whole)
    for device in ("cuda", "cpu"):
        began = time.perf_counter()
        settings = {"model.name": "resnet18", "mode": "split", "split.cut": 2, "data.samples_per_device": 640}
        train(settings | {"training.device": device})
        threads = os.environ.get("LOWTIDE_THREADS", "1")
        print(f"resnet18 at cut 2, 80 batches, on {device} with {threads} thread: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    main()
