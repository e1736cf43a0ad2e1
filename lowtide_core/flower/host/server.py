"""Runs the ServerApp from its start to its end."""

from __future__ import annotations

import os
from typing import Any

from . import forking
from .channel import LOADED, SERVER_NODE_ID, Channel
from .client import load_client
from .loading import RUN_ID, act_as, flower_version, load, report_failure


def serve(channel: Channel, setup: dict[str, Any]) -> None:
    version = flower_version(setup)
    from flwr.common import Context, RecordDict
    from flwr.server import ServerApp

    from .grid import LowtideGrid
    from .results import Results
    from .rounds import Rounds, Stopped
    from .sampling import adapt_flower

    rounds = Rounds(channel, Results(), setup["rounds"], setup["selects"])
    adapt_flower(grid := LowtideGrid(rounds), rounds)  # before the app imports any of what that replaces
    act_as(SERVER_NODE_ID)
    app = load(setup["server"], setup["folder"], ServerApp)
    if setup["fork_server"]:
        forking.start_fork_server(setup["fork_server"], channel, lambda: load_client(setup))
    forking.end_on_hang_up(channel)
    channel.send({"kind": LOADED, "version": version, "pid": os.getpid()})
    try:
        rounds.begin()
        app(grid, Context(RUN_ID, SERVER_NODE_ID, {}, RecordDict(), dict(setup["config"])))
        grid.deliver()
    except Stopped:
        return
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            report_failure(channel, error, setup, rounds.results.model())
            return
    rounds.end()
