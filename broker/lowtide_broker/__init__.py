"""The MQTT broker, its credentials and its topic access rules."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class RunningBroker:
    """A broker that is listening, whichever engine it is."""

    port: int
    review_credentials: Callable[[], object]  # call it once they have changed. It raises if that cannot be enforced
    is_alive: Callable[[], bool]
