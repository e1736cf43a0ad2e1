from pathlib import Path

from lowtide.comparison.grid import Point


class ComparisonObserver:
    """Hears how a comparison goes. This one says nothing."""

    def started(self, folder: Path, done: int, cells: int) -> None: ...

    def advanced(self, cells: float) -> None:
        """How many are done, counting those under way by their rounds."""

    def ended(self, point: Point, error: str) -> None: ...

    def notice(self, text: str) -> None: ...
