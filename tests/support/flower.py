"""Small Flower apps, and the environment that has Flower."""

import os
import textwrap
from pathlib import Path

import pytest

import lowtide
from tests.support import ROOT

EXAMPLES = ROOT / "examples" / "flower"

_PROJECT = """
[tool.flwr.app.components]
serverapp = "server:app"
clientapp = "client:app"

[tool.flwr.app.config]
num-server-rounds = 3
fraction-train = 1.0
model = { size = 3 }
"""
_IMPORTS = """
import os, random, sys, time
import numpy as np
from flwr.app import *
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
"""
# Each node adds its partition's number times the count of its trainings, which is in its state.
_CLIENT = """
app = ClientApp()

@app.train()
def train(message, context):
    node = context.node_config["partition-id"]
    count = context.state.setdefault("own", MetricRecord({{"count": 0}}))["count"] + 1
    context.state["own"]["count"], change = count, node * count
    round = message.content["config"]["server-round"] if "config" in message.content else 0
{}
    arrays = ArrayRecord([message.content["arrays"].to_numpy_ndarrays()[0] + change])
    metrics = MetricRecord({{"num-examples": 1, "count": count}})
    return Message(RecordDict({{"arrays": arrays, "metrics": metrics}}), reply_to=message)

@app.evaluate()
def evaluate(message, context):
    metrics = MetricRecord({{"num-examples": 1, "loss": 2.0, "acc": 0.5}})
    return Message(RecordDict({{"metrics": metrics}}), reply_to=message)

@app.query("config")
def query(message, context):
    return Message(RecordDict({{"node": ConfigRecord(context.node_config | context.run_config)}}), reply_to=message)
"""
_SERVER = """
app = ServerApp()

@app.main()
def main(grid, context):
    config = context.run_config
    rounds, arrays = config["num-server-rounds"], ArrayRecord([np.zeros(config["model.size"])])

    def send(nodes, kind="train", **options):
        return grid.send_and_receive([Message(RecordDict({{"arrays": arrays}}), n, kind) for n in nodes], **options)
{}
"""
AVERAGING = 'FedAvg(config["fraction-train"], fraction_evaluate=0).start(grid, arrays, rounds)'


def python():
    """`make test-system` makes this environment. LOWTIDE_FLOWER names another, such as an older release's."""
    environment = Path(os.environ.get("LOWTIDE_FLOWER", ROOT / ".venv" / "flower"))
    if not environment.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Flower is not installed; `make test-system` does that")
    return str(environment / "bin" / "python")


def write_app(folder, server=AVERAGING, client=""):
    """`server` is the rest of its main function, and `client` goes into its training."""
    (folder := folder / "app").mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text(_PROJECT)
    for name, template, lines in (("server.py", _SERVER, server), ("client.py", _CLIENT, client)):
        (folder / name).write_text(_IMPORTS + template.format(textwrap.indent(textwrap.dedent(lines), "    ")))
    return folder


def run_app(app, out, settings=None, run=lowtide.replay, **options):
    return run(app, {"flower.python": python(), "fleet.devices": 4} | (settings or {}), out=out, **options)


def log_of(result):
    return (result.folder / "app.log").read_text()


def is_alive(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:  # noqa: PTH123
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
