"""The time that a real device takes to load its share of a data set, and its memory when it trains (Linux).

Usage: python benchmarks/speed/device_data.py DATASET FOLDER
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

from lowtide_core.data.settings import Data
from lowtide_core.learning.settings import LocalFiles, TaskConfig
from lowtide_core.learning.workloads import build_workload, open_workload
from lowtide_core.runtime.policy import TESTBED


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def device(label, task_config, model_spec):
    workload, before, started = open_workload(task_config, model_spec), megabytes("VmRSS"), time.process_time()
    samples = workload.prepare(0)
    seconds, kept = time.process_time() - started, megabytes("VmRSS") - before
    workload.train(workload.initial(workload.context()), workload.context(0, 0))
    print(
        f"{label}: {samples} samples in {seconds:.3f} CPU-seconds, which left {kept:.1f} MB more in memory; "
        f"{megabytes('VmHWM'):.0f} MB at the peak, training included."
    )


def main(dataset, folder):
    task_config = TaskConfig(0, 100, Data(dataset, folder))
    model_spec, own = build_workload(task_config, TESTBED).spec, task_config.with_local_files(LocalFiles(data=folder))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["LOWTIDE_CACHE"] = cache
        for label in ("First load", "Later loads"):
            process = multiprocessing.get_context("spawn").Process(target=device, args=(label, own, model_spec))
            process.start()
            process.join()


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    main(*sys.argv[1:])
