"""Many agents, a large model and many rounds, over TLS on both brokers.

python -m benchmarks.lan.scale fleet|large|memory [--engine amqtt|mosquitto]
"""

import argparse
import asyncio
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.lan.support import DEVICE, Lab, check
from device_agent.config.from_join_file import open_device
from device_agent.config.join_file import read_join_file
from device_agent.runtime.service import drive_agent
from device_agent.runtime.state_dir import StateDir
from lowtide.config.experiment_file import load_experiment
from lowtide.runner.local import allow_sockets
from lowtide.testbed.broker import ENGINES
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.mqtt.driver import ComputeThread
from lowtide_core.runtime.policy import TESTBED

_FLEETS = {"amqtt": 300, "mosquitto": 1000}
_MODEL = """from torch import nn

def build(shape, classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, {width}), nn.ReLU(), nn.Linear({width}, classes))
"""
_WIDTH_OF_240_MB = 75_500
_FLAT_MB = 10.0  # one leaked model a round would be 320 MB


def _model(folder: Path, width: int) -> str:
    (folder / "model.py").write_text(_MODEL.format(width=width))
    return f"{folder / 'model.py'}:build"


def host_agents(folder: Path, settings: dict[str, Any]) -> None:
    """All of a fleet's agents in one process, each with its own join file, connection and state.

    They share one loaded data set, as under `lowtide run`, where each real device would load its own.
    """
    workload = prepare(load_experiment(None, settings), TESTBED).workload
    joins = [read_join_file(path) for path in folder.glob("*.join")]
    allow_sockets(len(joins))

    async def host() -> None:
        worker, agents = ComputeThread(), []
        for join in joins:
            home = StateDir(folder / join.name, real_device=False)
            device = replace(open_device(join, home.folder), workload=workload)
            agents.append(drive_agent(device, home, join.endpoint(), worker, print))
        await asyncio.gather(*agents)

    asyncio.run(host())


def fleet(folder: Path, engine: str) -> str:
    model, devices = _model(folder, 8), _FLEETS[engine]
    experiment = {"rounds": 3, "model.name": model, "data.samples_per_device": 1}
    with Lab(folder, engine, devices, experiment) as lab:
        lab.commands["agents"] = (
            sys.executable,
            "-c",
            _HOST,
            Path(__file__).parents[2],
            folder,
            json.dumps(lab.settings),
        )
        lab.start("broker", "coordinator", "agents")
        lab.check_against_replay(lab.finish())
        peak_mb = lab.resident_mb("broker", peak=True)
    return f"{devices} agents all train in each of 3 rounds, to a replay's model; the broker peaks at {peak_mb:.0f} MB"


def large(folder: Path, engine: str) -> str:
    model = _model(folder, _WIDTH_OF_240_MB)
    experiment = {"rounds": 1, "model.name": model, "data.samples_per_device": 10}
    with Lab(folder, engine, 1, experiment, device=DEVICE | {"model": model}) as lab:
        lab.start()
        summary = lab.finish()
        lab.check_against_replay(summary)
        peak_mb = lab.resident_mb("broker", peak=True)
    down_mb, up_mb = (summary["bytes"][way] / 1e6 for way in ("down", "up"))
    return f"{down_mb:.1f} MB down and {up_mb:.1f} MB up in packets under 2 MB; the broker peaks at {peak_mb:.0f} MB"


def memory(folder: Path, engine: str) -> str:
    parties, marks = ("broker", "coordinator", "device-0"), (100, 200, 300, 400, 500)
    series: dict[str, list[float]] = {name: [] for name in parties}
    with Lab(folder, engine, 2, {"rounds": 530}) as lab:
        lab.start()
        for mark in marks:
            lab.wait_for_rounds(mark)
            for name in parties:
                series[name].append(lab.resident_mb(name))
        lab.finish()
    text = "; ".join(f"{name} {' '.join(f'{mb:.0f}' for mb in values)}" for name, values in series.items())
    check(all(values[-1] - values[0] < _FLAT_MB for values in series.values()), f"memory grows: {text}")
    return f"resident MB at rounds {marks}: {text}"


_HOST = """import json, pathlib, sys
sys.path.insert(0, sys.argv[1])
from benchmarks.lan.scale import host_agents
host_agents(pathlib.Path(sys.argv[2]), json.loads(sys.argv[3]))"""

if __name__ == "__main__":
    trials = {"fleet": fleet, "large": large, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--engine", choices=ENGINES, action="append")
    arguments = parser.parse_args()
    for engine in arguments.engine or ENGINES:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{engine}: {trials[arguments.trial](Path(scratch), engine)}", flush=True)
