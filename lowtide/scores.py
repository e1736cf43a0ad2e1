"""How a run's scores read in reports and on the terminal."""

from collections.abc import Callable

from lowtide import formats
from lowtide_coordinator.storage.progress import DeviceScoring
from lowtide_coordinator.storage.summary import Summary
from lowtide_coordinator.storage.summary.scores import DeviceScore, DeviceSpread, Score

SCORINGS: dict[DeviceScoring, str] = {
    "final-model": "the final model, on held-out data like each device's own",
    "received-model": "the last model that each device received, on data that it holds out",
    "own-model": "each device's own model, as it last scored that",
    "training": "each device's last training, so not held-out data",
}
_MAX_OTHERS = 6


def shown_as(score: Score) -> Callable[[float], str]:
    return formats.percent if score.is_share else formats.number


def other_scores(summary: Summary) -> list[tuple[Score, float]]:
    """The last values of the first few beside the run's own, but for the loss, which means little to a reader."""
    values = ((score, summary.metrics[score.metric]) for score in summary.other_scores if score.metric != "loss")
    return [(score, value) for score, value in values if value is not None][:_MAX_OTHERS]


def saved_model(summary: Summary) -> tuple[str, str] | None:
    """Its score and what that is on, where it is not the last round's."""
    if summary.model_score is None or summary.model_score == summary.final_score:
        return None
    data = "all the devices' held-out data" if "held-out" in summary.score.name else "the test set"
    return shown_as(summary.score)(summary.model_score), f"{summary.score.short} on {data}"


def spread_ends(spread: DeviceSpread) -> list[tuple[str, DeviceScore]]:
    """The worst and the best or, for a metric with no goal, the lowest and the highest."""
    if spread.worst and spread.best:
        return [("worst", spread.worst), ("best", spread.best)]
    return [("lowest", spread.devices[0]), ("highest", spread.devices[-1])]


def spread_sentence(summary: Summary) -> str:
    if (spread := summary.spread) is None:
        return ""
    show, scored, fleet = shown_as(summary.score), len(spread.devices), summary.devices
    over = f"{scored:,} of {fleet:,}" if scored < fleet else f"{scored:,}"
    if spread.alike:
        lowest, highest = show(spread.devices[0].value), show(spread.devices[-1].value)
        if lowest == highest:
            return f"Over {over} devices: {lowest} on each. That is {SCORINGS[spread.scoring]}."
        values = f"{lowest} to {highest}, median {show(spread.median)}"
        return f"Over {over} devices: {values}. Their data is iid, so they differ by chance alone."
    one, other = (f"{end} {show(each.value)} ({each.device or 'private'})" for end, each in spread_ends(spread))
    return f"Over {over} devices: {one}, median {show(spread.median)}, {other}. That is {SCORINGS[spread.scoring]}."
