import subprocess
import sys

INTERRUPTED_WHILE_TRAINING = """
import asyncio, threading, torch
from lowtide_core.runtime.events import Compute
from lowtide_core.exits import exit_statuses
from lowtide_core.mqtt.driver import ComputeThread

began = threading.Event()

def train():
    while True:
        torch.ones(200, 200) @ torch.ones(200, 200)
        began.set()

async def start():
    ComputeThread().submit(Compute(train), print)

with exit_statuses():
    asyncio.run(start())
    began.wait()
    raise KeyboardInterrupt
"""


def test_ctrl_c_in_mid_training_exits_with_130_and_no_abort():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_WHILE_TRAINING], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (130, b"")
