"""What goes wrong in the background ends the driver, or the computation, with the cause."""

import asyncio
import sys

import pytest

from lowtide_core.errors import Failed
from lowtide_core.mqtt import connection
from lowtide_core.mqtt.driver import ComputeThread, LiveDriver
from lowtide_core.runtime import events
from tests.support.lan import PATIENCE_S, make_testbed, running_broker


class Sleeper:
    """Connects, and goes to sleep at once."""

    wake_at = float("inf")

    def handle(self, event, now):
        return [events.Connect(("lowtide/down/_status",))] if isinstance(event, events.Tick) else [events.Disconnect(1)]


def fail(*_, **__):
    raise LookupError("a bug")


@pytest.mark.parametrize("where", ["connect", "loop_read", "loop_write", "suspend"])
def test_an_exception_behind_the_connection_ends_the_driver(tmp_path, monkeypatch, where):
    testbed = make_testbed(tmp_path)
    if where != "suspend":
        monkeypatch.setattr(connection.mqtt.Client, where, fail)

    async def drive():
        driver = LiveDriver(Sleeper(), testbed.endpoint("_status"), None, save=print, notify=print, suspend=fail)
        await asyncio.wait_for(driver.run(), PATIENCE_S)

    with running_broker(testbed), pytest.raises(LookupError, match="a bug"):
        asyncio.run(drive())


def test_the_compute_thread_outlives_a_call_of_sys_exit():
    async def compute():
        thread, results = ComputeThread(), asyncio.Queue()
        for call in (sys.exit, int):
            thread.submit(events.Compute(call), results.put_nowait)
        thread.close()
        return [await asyncio.wait_for(results.get(), PATIENCE_S) for _ in range(2)]

    exited, after = asyncio.run(compute())
    assert isinstance(exited.error, Failed) and "SystemExit" in str(exited.error) and after.result == 0
