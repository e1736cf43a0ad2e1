from dataclasses import dataclass


@dataclass(frozen=True)
class Backoff:
    """Exponential back-off: a delay that doubles with each failed attempt, up to a limit."""

    first_s: float
    longest_s: float

    def delay_s(self, failures: int) -> float:
        return min(self.first_s * (1 << min(failures, 32)), self.longest_s)
