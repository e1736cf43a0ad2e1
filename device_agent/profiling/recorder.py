"""Records this device's profile: it rests, and then trains under a meter at several sizes."""

import functools
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from device_agent.meters import Meter, measure
from device_agent.meters.cpu_time import this_hardware
from lowtide_core.accounting.cost import Cost, WorkSize
from lowtide_core.errors import Failed
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.workloads import build_workload
from lowtide_core.runtime.policy import RUN
from lowtide_profiles.making import make_profile
from lowtide_profiles.profile import Profile


@dataclass(frozen=True)
class Plan:
    """The trainings that a profile is recorded from."""

    task_config: TaskConfig
    sizes: Sequence[int]  # in samples
    batch_sizes: Sequence[int]  # the first at every size, and the others at the largest
    repeats: int
    window_s: float  # a training is repeated for this long, or for as long as the meter needs


def record_profile(name: str, meter: Meter, plan: Plan, say: Callable[[str], None]) -> Profile:
    shapes = [(samples, plan.batch_sizes[0]) for samples in plan.sizes]
    shapes += [(max(plan.sizes), batch_size) for batch_size in plan.batch_sizes[1:]]
    shapes = shapes[:1] if plan.task_config.workload.name else shapes  # it chooses its own samples and batches
    trainings = dict(_training(plan.task_config, *shape) for shape in shapes)
    window_s = max(plan.window_s, meter.shortest_s)
    say(f"Recording with {meter.name}, for at least {window_s * (plan.repeats * len(trainings) + 2):.0f} s.")

    idle_watts = None
    if meter.includes_idle:
        time.sleep(window_s)  # loading torch has just kept the device busy, and some meters lag
        idle_watts = meter.idle_watts = read_idle_watts(meter, window_s)
        say(f"Idle: {idle_watts:.4g} W")
    for train in trainings.values():
        train()  # the first call loads code and fills caches
    readings: dict[WorkSize, list[Cost]] = {work_size: [] for work_size in trainings}
    for _ in range(plan.repeats):  # sizes alternate, so that a device that warms up does not tilt the line
        for work_size, train in trainings.items():
            cost = read(meter, train, window_s)
            readings[work_size].append(cost)
            what = f"{work_size.samples} samples" + f" in batches of {work_size.batch_size}" * (not work_size.own)
            say(f"{what}: {cost.joules:.4g} J in {cost.seconds:.3g} s ({cost.source})")
    how = "Recorded with" if meter.source == "measured" else "Modelled, not measured, with"
    source = f"{how} {meter.name} on {platform.system()} {platform.machine()}, {datetime.now(UTC):%Y-%m-%d}."
    return replace(
        make_profile(name, source, readings, idle_watts), hardware=this_hardware(meter.place), scope=meter.scope
    )


def read(meter: Meter, work: Callable[[], object], window_s: float) -> Cost:
    """The cost of one call of `work`, which is repeated to fill the window. Raises Failed if there is no figure."""
    cost = measure(meter, work, at_least_s=window_s)
    if not cost.joules:
        raise Failed(f"The meter {meter.name} gave no figure, so nothing was written. {cost.note}")
    return cost


def read_idle_watts(meter: Meter, window_s: float) -> float:
    rest = read(meter, lambda: time.sleep(window_s), window_s)
    return (rest.joules or 0.0) / rest.seconds


def _training(task_config: TaskConfig, samples: int, batch_size: int) -> tuple[WorkSize, Callable[[], object]]:
    data = replace(task_config.data, samples_per_device=samples)
    training = replace(task_config.training, batch_size=batch_size)
    workload = build_workload(replace(task_config, data=data, training=training), RUN)
    size, context = workload.work_size(workload.prepare(0)), workload.context(0, 0)
    return size, functools.partial(workload.train, workload.initial(context), context)
