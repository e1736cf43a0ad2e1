"""A testbed on the loopback address, with its broker on a thread of this process."""

import contextlib
import queue
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import paho.mqtt.client as mqtt
import pytest
from paho.mqtt.enums import CallbackAPIVersion

from benchmarks.lan.support import DEVICE, free_port
from device_agent.runtime.service import serve
from lowtide.runner.handle import Observer
from lowtide.testbed.broker import serve_broker
from lowtide.testbed.coordinator import run_on_testbed
from lowtide.testbed.enrolment import enroll, revoke
from lowtide.testbed.folder import FORMAT, Settings, Testbed
from lowtide.testbed.status import read_status
from lowtide_coordinator.storage.record import Record
from lowtide_core.errors import Failed
from tests.support import program

PATIENCE_S = 60
SMALL = {"rounds": 2, "training.epochs": 1, "data.samples_per_device": 20}


def make_testbed(folder, *devices, host="127.0.0.1", **options):
    """The join files lie beside the testbed, as NAME.join."""
    testbed = Testbed.create(folder / "test bed", Settings(FORMAT, host, free_port()))
    for name in devices:
        enroll(testbed, name, folder / f"{name}.join", DEVICE | options)
    return testbed


def begin_run(testbed, settings):
    """Opens or resumes a run, and stops before it connects. Gives its folder, its grids and what it said."""
    run = SimpleNamespace(said="")

    class Stopping(Observer):
        def notice(self, text):
            run.said += text

        def started(self, folder, first_round, rounds):
            run.folder = folder
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        run_on_testbed(testbed, None, settings, None, Stopping())
    with Record.open(run.folder) as record:
        run.grids = [grid["label"] for grid in record.description().grids]
    return run


def eventually(condition):
    give_up_at = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < give_up_at
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def running_broker(testbed, engine="amqtt"):
    """Yields the list of what the broker has said."""
    if engine == "mosquitto":
        program("mosquitto")
    said, stop = [], threading.Event()
    thread = threading.Thread(target=serve_broker, args=(testbed, engine, said.append, stop), daemon=True)
    thread.start()
    try:
        eventually(lambda: said or not thread.is_alive())
        assert "listening" in said[0]
        yield said
    finally:
        stop.set()
        thread.join()


@contextlib.contextmanager
def agents(testbed, *names, host=None, overrides=None):
    """Each on a thread. They are stopped by revoking them, so the broker must outlive this."""
    folder = testbed.path.parent
    with ThreadPoolExecutor(len(names)) as pool:
        running = [
            pool.submit(serve, folder / f"{n}.join", host, folder / n, (overrides or {}).get(n, {}), one_run=False)
            for n in names
        ]
        try:
            if overrides:  # an agent with its own code forks, which must not find this thread inside an import
                # Nor inside SQLite, whose mutex would stay held in the child. It is the child that writes the log.
                eventually(lambda: all((folder / name / "agent.log").exists() for name in names))
                eventually(lambda: states(testbed, wait_s=0.1).items() >= {(name, "online") for name in names})
            yield
        finally:
            for name in names:
                revoke(testbed, name)
        for agent in running:
            with pytest.raises(Failed, match="revoked"):
                agent.result(PATIENCE_S)


def states(testbed, **options):
    return {device.name: device.state for device in read_status(testbed, **options).devices}


class Client:
    """A plain MQTT client, which does what it is told whatever the rules."""

    def __init__(self, endpoint, *, client_id=None, will=None, clean=True):
        self._replies, self._messages, self.dropped = queue.Queue(), queue.Queue(), threading.Event()
        self._paho = paho = mqtt.Client(
            CallbackAPIVersion.VERSION2, client_id or endpoint.username, clean, reconnect_on_failure=False
        )
        paho.username_pw_set(endpoint.username, endpoint.token)
        if endpoint.tls is not None:
            paho.tls_set_context(endpoint.tls)
        if will is not None:
            paho.will_set(will, b"will", qos=1, retain=True)
        paho.on_connect = lambda _, __, ___, reason, ____: self._replies.put(not reason.is_failure)
        paho.on_subscribe = paho.on_publish = lambda *_: self._replies.put(True)
        paho.on_message = lambda _, __, message: self._messages.put((message.topic, message.payload))
        paho.on_disconnect = lambda *_: (self.dropped.set(), self._replies.put(False))
        paho.connect(endpoint.host, endpoint.port)
        paho.loop_start()
        self.admitted = self._reply()

    def subscribe(self, *filters):
        self._paho.subscribe([(topic, 1) for topic in filters])
        assert self._reply()
        return self

    def publish(self, topic, payload=b"x", retain=False):
        """Whether the broker acknowledged it."""
        self._paho.publish(topic, payload, qos=1, retain=retain)
        return self._reply()

    def received_before(self, sender, topic):
        """The topics that arrive ahead of a marker, which `sender` publishes on `topic`."""
        assert sender.publish(topic, b"marker")
        return [t for t, _ in iter(lambda: self._messages.get(timeout=PATIENCE_S), (topic, b"marker"))]

    def receive(self):
        return self._messages.get(timeout=PATIENCE_S)

    def vanish(self):
        self._paho.socket().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._paho.disconnect()
        self._paho.loop_stop()

    def _reply(self):
        return self._replies.get(timeout=PATIENCE_S)
