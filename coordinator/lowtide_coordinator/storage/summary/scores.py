"""What a run's `accuracy` and `loss` are figures of. That depends on its workload and its mode."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_coordinator.storage.record import Description

RETURN = "return"


@dataclass(frozen=True)
class Score:
    """The words for a run's `accuracy`."""

    name: str = "test accuracy"
    short: str = "accuracy"  # for a column's heading
    meaning: str = ""  # where the name needs explaining

    @classmethod
    def of(cls, description: Description) -> "Score":
        score = cls()
        if _is_reinforcement(description):
            meaning = "A test episode is solved if its return, the sum of its rewards, comes to the threshold."
            score = cls("share of episodes solved", "solved", meaning)
        elif description.experiment["data"]["partition"] == "local":
            meaning = "Accuracy is on the test set or, where there is none, on examples that the devices hold out."
            score = cls("accuracy", "accuracy", meaning)
        if description.experiment["mode"] == "cfa":
            meaning = "Under cfa each device has a model of its own, and a round's score is the mean of theirs."
            score = cls(f"devices' mean {score.name}", score.short, f"{score.meaning} {meaning}".strip())
        return score

    @classmethod
    def common(cls, scores: Iterable["Score"]) -> "Score":
        """Words that are true of them all."""
        distinct = set(scores) or {cls()}
        if len(distinct) == 1:
            return distinct.pop()
        shorts = {score.short for score in distinct}
        return cls(short := shorts.pop() if len(shorts) == 1 else "score", short)


def with_return(round: RoundRecord, description: Description) -> RoundRecord:
    """Reinforcement learning records minus its mean return as the loss. This gives the return its own name."""
    if round.loss is None or not _is_reinforcement(description):
        return round
    return replace(round, metrics={RETURN: 0.0 - round.loss} | round.metrics)


def _is_reinforcement(description: Description) -> bool:
    return bool(description.experiment.get("reinforcement", {}).get("environment"))
