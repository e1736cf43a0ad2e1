"""A run's progress on standard error, and its closing summary on standard output."""

import contextlib
import dataclasses
import functools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TimeRemainingColumn

from lowtide import formats
from lowtide.runner.handle import Observer
from lowtide_coordinator.storage.flags import FLAGS
from lowtide_coordinator.storage.progress import RoundRecord
from lowtide_coordinator.storage.summary import Summary
from lowtide_core.allocator import fewer_collections


class _Display(Observer):
    """A bar on a terminal; elsewhere a line a second at most."""

    def __init__(self) -> None:
        self.bar = progress_bar("round", MofNCompleteColumn(), BarColumn(), "{task.description}", TimeRemainingColumn())
        self._console = self.bar.console
        self._task = self.bar.add_task("starting")
        self._shown_at, self._rounds = 0.0, 0
        self.folder: Path | None = None

    def started(self, folder: Path, first_round: int, rounds: int) -> None:
        self.folder, self._rounds = folder, rounds
        self.notice(f"Resuming from round {first_round} in {folder}" if first_round else f"Writing to {folder}")
        self.bar.update(self._task, total=rounds, completed=first_round)
        if self._console.is_terminal:
            self.bar.start()

    def committed(self, round: RoundRecord, grams: float) -> None:
        done = round.round + 1
        if time.monotonic() - self._shown_at < (0.05 if self._console.is_terminal else 1) and done < self._rounds:
            return
        self._shown_at = time.monotonic()
        text = f"{grams:.4g} g" if round.accuracy is None else f"accuracy {round.accuracy:.1%}, {grams:.4g} g"
        if self._console.is_terminal:
            self.bar.update(self._task, completed=done, description=text, refresh=True)
        else:
            self.notice(f"round {done}/{self._rounds}: {text}")

    def notice(self, text: str) -> None:
        self._console.print(text)


@contextlib.contextmanager
def showing_progress() -> Iterator[Observer]:
    display = _Display()
    try:
        yield display
    except KeyboardInterrupt:
        if display.folder is not None:
            display.notice(f"Stopped. The same command resumes from the last round committed in {display.folder}.")
        sys.exit(130)
    finally:
        if display.bar.live.is_started:
            display.bar.stop()


def conclude(summary: Summary, folder: Path, *, as_json: bool) -> None:
    """Writes the report, unless the run had finished before, and prints the summary."""
    report = folder / "report.html"
    if not report.exists() or report.stat().st_mtime < (folder / "summary.json").stat().st_mtime:
        with fewer_collections():
            from lowtide.report import write_report  # it loads matplotlib

            write_report(folder)
    if as_json:
        print(json.dumps(dataclasses.asdict(summary) | {"folder": str(folder)}))
    else:
        print("\n".join(_summary_lines(summary, folder)))


def _mass(grams: float) -> str:
    return f"{formats.number(grams / 1000)} kg" if grams >= 1000 else f"{formats.number(grams)} g"


def _between(bounds: list[float]) -> str:
    return f"{_mass(bounds[0])} to {_mass(bounds[1])} (5 to 95%)"


def _summary_lines(summary: Summary, folder: Path) -> Iterator[str]:
    total, counts = summary.grams["total"], summary.selections.values()
    yield f"\n{summary.rounds} rounds in {summary.seconds:.1f} s: {summary.ended}."
    if summary.final_accuracy is not None:
        yield f"Accuracy: {summary.final_accuracy:.1%} at the end, {summary.best_accuracy:.1%} at best."
    yield f"\n  {'':12}{'g CO2e':>12}{'share':>8}   obtained"
    for activity, sources in sorted(summary.sources.items(), key=lambda item: -summary.grams[item[0]]):
        grams = summary.grams[activity]
        how = ", ".join(s if len(sources) == 1 else f"{g / (grams or 1):.0%} {s}" for s, g in sources.items())
        yield f"  {activity:12}{formats.number(grams):>12}{grams / (total or 1):8.1%}   {how}"
    yield f"  {'total':12}{formats.number(total):>12}{'':11}{_between(summary.grams_range)}\n"
    if (wall := summary.wall) is not None:
        yield "That is the extra carbon, on hardware that is on anyway. Not to be added to it:"
        hours = formats.number(wall.seconds / 3600)
        drawn = f"{_mass(wall.grams)}, {_between(wall.grams_range)}"
        yield f"  At the wall, in {hours} hours with the router and the coordinator: {drawn}."
        yield f"  Making the devices, by their time at work: {_mass(summary.embodied_grams or 0.0)}.\n"
    for activity, rows in summary.unknown.items():
        yield f"Unknown, and in no total: {rows} row(s) of {activity}. ledger.csv says why."
    yield f"Communication: {summary.grams['communication']:.3g} g for {sum(summary.bytes.values()) / 1e6:.1f} MB."
    if summary.training_saved is not None:
        word = "less" if summary.training_saved >= 0 else "more"
        yield f"Training: {abs(summary.training_saved):.1%} {word} carbon than is expected of random selection."
    if summary.hindsight:
        distance = summary.grams["training"] / summary.hindsight - 1
        yield f"Hindsight: the best fair schedule trains for {summary.hindsight:.4g} g; this is {distance:+.1%} off."
    for number, stage in enumerate(summary.stages, 1):
        accuracy = "" if stage.final_accuracy is None else f", ending at {stage.final_accuracy:.1%}"
        yield f"Stage {number}: {stage.rounds} rounds, {stage.grams_total:.4g} g{accuracy}."
    if any(counts):
        yield f"Selection: {sum(counts)} trainings, {min(counts)} to {max(counts)} for each device."
    for flag, rounds in summary.flagged_rounds.items():
        yield f"{rounds} round(s) {FLAGS.get(flag, flag)}."
    yield from summary.notes
    yield f"\nResults: {folder}"


def progress_bar(*columns: str | ProgressColumn, transient: bool = False) -> Progress:
    """It is drawn only on a terminal, and has no refresh thread, because its callers fork."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    plain = functools.partial(Progress, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
    return plain(*columns, console=console, transient=transient, disable=not console.is_terminal)
