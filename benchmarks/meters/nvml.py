"""Checks the NVML meter against nvidia-smi's own power log, under a steady CUDA load. It needs an NVIDIA GPU."""

import statistics
import subprocess
import time
from argparse import ArgumentParser, RawTextHelpFormatter

import torch

from device_agent.meters import Place, measure, open_meter
from device_agent.meters.nvml import Board, PowerNvml

REPEATS = 5
SMI = ["nvidia-smi", "--id=0", "--query-gpu=power.draw.instant", "--format=csv,noheader,nounits", "--loop-ms=20"]


def main() -> None:
    counter, sampled = open_meter("nvml"), PowerNvml(Place(), Board("0"))
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)

    def work() -> None:
        (matrix @ matrix).sum().item()

    work()
    time.sleep(3)
    print(f"{counter.covers}; chosen by default: {open_meter(None).name}")
    print(f"warming up: {measure(counter, work, at_least_s=8)}")
    print(f"one call:   {measure(counter, work, at_least_s=0)}")
    for label, meter, seconds in (("counter", counter, 1), ("counter", counter, 5), ("power", sampled, 5)):
        pairs = []
        for _ in range(REPEATS):
            with subprocess.Popen(SMI, stdout=subprocess.PIPE, text=True) as log:
                cost = measure(meter, work, at_least_s=seconds)
                log.terminate()
                logged = statistics.fmean(map(float, log.communicate()[0].splitlines()[:-1]))
            assert cost.joules is not None, cost.note
            pairs.append((cost.joules / cost.seconds, logged))
        watts, logged = (statistics.fmean(column) for column in zip(*pairs, strict=True))
        worst = max(abs(ours / theirs - 1) for ours, theirs in pairs)
        print(
            f"{label}, {seconds} s: {watts:.1f} W; nvidia-smi {logged:.1f} W; worst of {REPEATS} is {worst:.1%} apart"
        )


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    main()
