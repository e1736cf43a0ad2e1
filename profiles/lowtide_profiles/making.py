"""Makes a profile from readings, and adds one profile to another."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, linear_regression, stdev

from lowtide_core.accounting.cost import OWN_WORK, Cost, WorkSize
from lowtide_core.errors import require
from lowtide_profiles.library import load_profile
from lowtide_profiles.profile import FORMAT, Profile, Recording
from lowtide_profiles.scaling import equivalent_macs


def make_profile(
    name: str, source: str, readings: Mapping[WorkSize, Sequence[Cost]], idle_watts: float | None
) -> Profile:
    """Each reading is of one training, has its joules, and covers the same. Unknown idle power counts as none."""
    recordings = tuple(_recording(work_size, costs) for work_size, costs in readings.items())
    every = [cost for costs in readings.values() for cost in costs]
    fixed_joules = _fixed_joules(recordings)
    return Profile(
        FORMAT,
        name,
        source,
        every[0].covers,
        active_watts=rounded(sum(cost.joules or 0 for cost in every) / sum(cost.seconds for cost in every)),
        idle_watts=rounded(idle_watts or 0.0),
        workloads=recordings,
        fixed_share=0.0 if fixed_joules == 0 else None,  # a fit that found no fixed cost rules out the default
        fixed_joules=fixed_joules or 0.0,
        assumed=("sleep_watts",) if idle_watts is not None else ("idle_watts", "sleep_watts"),
    )


def check_destination(path: Path, covers: str) -> Profile | None:
    """The profile that is there. It refuses a file that figures with this scope could not be added to."""
    if not path.exists():
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        require(folder.is_dir() and os.access(folder, os.W_OK), f"{folder} cannot be written to. Choose another --out.")
        return None
    old = load_profile(str(path.resolve()))
    require(
        old.covers == covers,
        f"{path} covers {old.covers}, and the new figures cover {covers}. They cannot be mixed: choose another --out.",
    )
    return old


def added_to_file(new: Profile, path: Path) -> Profile:
    """What `path` should hold. A profile that is there keeps its name, its other workloads and its cuts."""
    old = check_destination(path, new.covers)
    if old is None:
        return new
    renewed = [recording.work_size for recording in new.workloads]
    kept = [each for each in old.workloads if all(each.work_size_beside(size) != size for size in renewed)]
    own = {(size.model, size.samples) for size in renewed if size.dataset == OWN_WORK}  # however they were sized
    kept = [each for each in kept if (each.model, each.samples) not in own]
    return replace(
        old,
        source=old.source if new.source in old.source else f"{old.source} {new.source}"[-1000:],
        workloads=(*kept, *new.workloads),
        fixed_share=new.fixed_share if old.fixed_share is None else old.fixed_share,
        fixed_joules=old.fixed_joules or new.fixed_joules,
        volts=old.volts or new.volts,
        battery_mah=old.battery_mah or new.battery_mah,
    )


def rounded(figure: float) -> float:
    return float(f"{figure:.5g}")


def _recording(work_size: WorkSize, costs: Sequence[Cost]) -> Recording:
    joules = [cost.joules or 0.0 for cost in costs]
    return Recording(
        work_size.dataset,
        work_size.model,
        work_size.macs,
        work_size.samples,
        round(work_size.epochs),
        work_size.batch_size,
        joules=rounded(fmean(joules)),
        seconds=rounded(fmean(cost.seconds for cost in costs)),
        modelled=any(cost.source == "modelled" for cost in costs),
        repeats=len(costs),
        spread=round(stdev(joules) / fmean(joules), 4) if len(costs) > 1 else None,
        step=work_size.step,
        forward_passes=work_size.forward_passes,
    )


def _fixed_joules(recordings: Sequence[Recording]) -> float | None:
    """Where the line through several sizes of one model's training meets no work at all. None if there is no line.

    Only the first batch size counts, since what a step costs is not known yet.
    """
    alike = [each for each in recordings if each.batch_size == recordings[0].batch_size]
    points = [(equivalent_macs(each.work_size), each.joules or 0.0) for each in alike]
    if len({work for work, _ in points}) < 2:
        return None
    slope, intercept = linear_regression(*zip(*points, strict=True))
    return rounded(max(0.0, intercept)) if slope > 0 else None
