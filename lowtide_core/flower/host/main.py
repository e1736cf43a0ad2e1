"""The life of an app's process: it loads one half of the app, says so, and serves Lowtide until that hangs up."""

from __future__ import annotations

import gc
import os
import sys

from . import forking
from .channel import Channel
from .loading import report_failure, seed_generators


def main() -> None:
    channel = Channel(os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what the app prints goes to its log
    setup, _ = channel.receive()
    try:
        seed_generators(setup["seed"])
        if setup["role"] == "server":
            from .server import serve
        else:
            from .client import serve
        serve(channel, setup)
    except (EOFError, BrokenPipeError):
        pass
    except BaseException as error:
        report_failure(channel, error, setup, {})
    else:  # Python's own exit joins the app's threads, calls its atexit functions and flushes its files
        gc.unfreeze()
        return
    sys.stdout.flush()
    forking.end_process()
