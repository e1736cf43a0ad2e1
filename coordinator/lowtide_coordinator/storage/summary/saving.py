"""The training carbon that selection saved, where the record supports such a claim."""

import math
from collections import defaultdict
from collections.abc import Iterable

from lowtide_coordinator.storage.progress import RoundRecord


def training_saved(
    rounds: list[RoundRecord],
    trainings: Iterable[tuple[int, str, float | None, float | None]],
    guessing: Iterable[str],
) -> float | None:
    """The share saved against random selection, by the devices' estimates. None if selection saved nothing knowable.

    Args:
        trainings: As `Record.trainings` gives them.
        guessing: The devices whose estimate may be a guess until they have trained, and a noisy reading after.
    """
    by_round: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for round, device, grams, _ in trainings:
        by_round[round][device] = grams or 0.0
    first_trained = {device: round for round in sorted(by_round, reverse=True) for device in by_round[round]}
    guessed_until = max((first_trained.get(device, math.inf) for device in guessing), default=-1)
    # Where devices train whether selected or not, as under fa, selection chooses only who uploads.
    counted = [r for r in rounds if r.round > guessed_until and by_round[r.round].keys() <= set(r.devices)]
    if all(math.isclose(round.grams_estimated, round.grams_random) for round in counted):
        return None
    at_random = math.fsum(round.grams_random for round in counted)
    saved = at_random - math.fsum(round.grams_estimated for round in counted)
    error = math.fsum(abs(math.fsum(by_round[r.round].values()) - r.grams_estimated) for r in counted)
    return saved / at_random if at_random and (guessed_until < 0 or abs(saved) > error) else None
