"""A device's states as the coordinator sees them, and every transition between them.

A device has two states at once. Its *connection* says whether a message would reach it now, and its
*participation* whether it may be selected. docs/reference/architecture.md has a diagram of these tables.
"""

from typing import Literal, TypeAlias

Connection: TypeAlias = Literal["offline", "awake", "asleep"]
Participation: TypeAlias = Literal["joining", "active", "unable", "late", "finished"]
DeviceEvent: TypeAlias = Literal[
    "checks in",
    "is given a lease",
    "loses its connection",  # its MQTT will arrived, or the coordinator restarted
    "is ready",  # it has sent estimates, and reports no problem
    "reports a problem",
    "misses a deadline",
    "catches up",  # it has said whether it began the work that it missed, so its fairness count is true again
    "sends its last ledger rows",
]

# For each state, the events that lead out of it. Any other event leaves it as it is.
CONNECTION: dict[Connection, dict[DeviceEvent, Connection]] = {
    "offline": {"checks in": "awake", "is given a lease": "asleep"},
    "awake": {"is given a lease": "asleep", "loses its connection": "offline"},
    "asleep": {"checks in": "awake"},
}
PARTICIPATION: dict[Participation, dict[DeviceEvent, Participation]] = {
    "joining": {"is ready": "active", "reports a problem": "unable", "sends its last ledger rows": "finished"},
    "active": {"reports a problem": "unable", "misses a deadline": "late", "sends its last ledger rows": "finished"},
    "unable": {"is ready": "active", "misses a deadline": "late", "sends its last ledger rows": "finished"},
    "late": {"catches up": "active", "sends its last ledger rows": "finished"},
    "finished": {},
}
