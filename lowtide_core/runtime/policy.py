from dataclasses import dataclass
from typing import Literal, TypeAlias

RunKind: TypeAlias = Literal["run", "replay", "dry-run", "testbed"]


@dataclass(frozen=True)
class RunPolicy:
    """All that differs between the kinds of run. Other code reads these fields, and does not branch on the kind."""

    kind: RunKind
    command: str
    trains: bool = True  # otherwise models are empty, payloads have only a size, and the run cannot resume
    real_time: bool = True  # otherwise it has a virtual clock and an in-memory broker
    # Real devices have their own names, grids and files, may fail or lose power, and keep their own ledgers.
    # Simulated ones are made from `[fleet]`, and share the coordinator's files.
    real_devices: bool = False


RUN = RunPolicy("run", "run")
REPLAY = RunPolicy("replay", "replay", real_time=False)
DRY_RUN = RunPolicy("dry-run", "replay --no-train", trains=False, real_time=False)
TESTBED = RunPolicy("testbed", "coordinator", real_devices=True)

POLICIES = {policy.kind: policy for policy in (RUN, REPLAY, DRY_RUN, TESTBED)}
