"""What can go wrong in a round, by its flag in rounds.csv."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

UNSCORED, LONG = "unscored", "long"

DROP_OUT = "drop-out"  # the experiment asks for these, so they are no trouble with a device

# Each completes "the round ...".
FLAGS = {
    "short": "had fewer devices than asked for",
    "late": "closed on the deadline",
    "absent": "opened with a device missing",
    "empty": "had no device to train",
    "dropped": "had a training that failed, or an update that was dropped",
    DROP_OUT: "lost a training to fleet.dropout, or to the end of a window",
    "outlier": "left out an update that was far from the others",
    "not-a-number": "had NaN in the model or its metrics",
    "overran": "had a training that did not fit its device's hours",
    LONG: "lasted longer than clock.round, so the grid's time and the devices' hours fell behind",
    "state-lost": "had a device that had lost what it keeps between rounds",
    "impossible-energy": "had a device that reported negative grams, which are counted as unknown",
    "neighbour-missed": "had a device that went ahead without a neighbour's model",
    "no-cut-complies": "had a device for which no cut complied with the policy",
    "evaluation-failed": "had an evaluation or a query of the app's that failed",
    "more-rounds": "also holds the app's further rounds, since the run had too few",
    "over-epsilon": "left the model as it was, since its sum would have passed stop.epsilon",
    "left-sum": "had a device that trained, and then dropped out of the secure sum",
    "no-quorum": "had no quorum, and left the model as it was",
    UNSCORED: "has yet to be scored on the test set, which the replay does as it goes on",
}
_MAX_LISTED = 5
MAX_NAMED = 20  # devices under one flag of one round, so that a record does not grow with the fleet


@dataclass(frozen=True)
class DeviceProblem:
    """A device that gave a round one of its flags."""

    device: str
    flag: str
    cause: str


def first_few(names: Iterable[str], count: int) -> str:
    """Lists the first of `count` devices in a sentence, and counts the rest."""
    return ", ".join(itertools.islice(names, _MAX_LISTED)) + f" and {count - _MAX_LISTED} more" * (count > _MAX_LISTED)
