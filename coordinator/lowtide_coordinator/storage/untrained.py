"""Why a run came to its end with no update in its model."""

from collections import Counter
from collections.abc import Sequence

from lowtide_coordinator.storage.progress import RoundRecord


def why_untrained(rounds: Sequence[RoundRecord], ended: str) -> str:
    if not rounds:
        return f"No round was run: {ended}. Raise stop.grams."
    opening = f"Nothing was trained in {len(rounds)} round(s)"
    problems = [problem for round in rounds for problem in round.problems if problem.flag != "overran"]
    if any(round.devices for round in rounds) and problems:
        cause = Counter(problem.cause for problem in problems).most_common(1)[0][0]
        names = sorted({problem.device for problem in problems if problem.cause == cause})
        more = f" and {len(names) - 5} more" * (len(names) > 5)
        return f"{opening}. {', '.join(names[:5])}{more}: {cause}."
    return (
        f"{opening}: no device was available in any of them. A device trains only in its own hours, and not while "
        "it says that it is unavailable. Lengthen clock.round, move clock.start, or widen the hours "
        "(fleet.window_hours, or `lowtide enroll --hours`)."
    )
