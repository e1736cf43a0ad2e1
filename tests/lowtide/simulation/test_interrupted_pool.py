import os
import sys

import pytest

from lowtide.simulation.workers import worker_pool
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.runtime.policy import REPLAY
from tests.support import tiny


@pytest.mark.skipif(sys.platform == "win32", reason="it writes to a pipe's file descriptor")
@pytest.mark.timeout(60)
def test_an_interrupt_does_not_wait_for_the_rest_of_a_killed_workers_result():
    with pytest.raises(KeyboardInterrupt), worker_pool(prepare(tiny({}), REPLAY), 2) as pool:
        os.write(pool._executor._result_queue._writer.fileno(), (256).to_bytes(4) + b"only the start")
        raise KeyboardInterrupt
