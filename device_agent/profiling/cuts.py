"""Times and meters one batch at each cut of a model."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from device_agent.meters import Meter, measure
from lowtide_core.data.partitions import Partitions
from lowtide_core.errors import require
from lowtide_core.learning.backends.torch.split import cut_benchmarks
from lowtide_core.learning.settings import TaskConfig
from lowtide_core.learning.workloads._torch import model_of
from lowtide_core.learning.workloads.supervised import Supervised
from lowtide_core.limits import MAX_PAYLOAD_BYTES
from lowtide_profiles.cuts import CutRecording, Side, frozen_sample_macs
from lowtide_profiles.profile import Profile


def workload_to_profile(config: TaskConfig, shape: tuple[int, ...], classes: int | None) -> Supervised:
    """It reads no data. The shape and the classes default to the data set's."""
    info = Partitions(config.data, 1, 0).info(load=False)
    require(
        4 * config.training.batch_size * math.prod(shape or info.shape) <= MAX_PAYLOAD_BYTES // 8,
        "A batch of that shape is too large to profile. Lower --batch-size.",
    )
    return Supervised(config, model_of(config, shape or info.shape, classes or info.classes).spec(0))


def record_cuts(
    workload: Supervised, sides: Iterable[Side], meter: Meter, seconds: float, notify: Callable[[str], None]
) -> Iterator[CutRecording]:
    """Each side runs alone on this machine, for at least `seconds` at each cut. Joules are kept only if measured."""
    work_size = workload.work_size(workload.config.training.batch_size)
    for side in sides:
        for cut in workload.cuts():
            if side == "server" and cut.last:
                continue
            benchmark = (cut_benchmarks.device_work if side == "device" else cut_benchmarks.server_work)(workload, cut)
            benchmark.work()  # the first call allocates, and picks kernels
            timed = _CpuTimed(benchmark.work)
            cost = measure(meter, timed, at_least_s=max(seconds, meter.shortest_s))
            if cost.joules is None:
                notify(f"Cut {cut.number} on the {side} has no energy: {cost.note}")
            batch, count = work_size.batch_size, benchmark.batches
            times = cost.seconds / count, timed.cpu_s / timed.calls / count
            recording = CutRecording(work_size.model, work_size.macs, batch, cut.number, side, *times)
            recording = replace(recording, frozen_sample_macs=frozen_sample_macs(work_size))
            if cost.source == "measured" and cost.joules is not None:
                recording = replace(recording, joules=cost.joules / count, meter=cost.meter, covers=cost.covers)
            yield replace(recording, up_bytes=cut.up_bytes(batch), down_bytes=cut.down_bytes(batch))


def with_cuts(profile: Profile, recordings: list[CutRecording]) -> Profile:
    """New recordings replace the old of the same model, batch size and side."""

    def key(recording: CutRecording) -> tuple[object, ...]:
        return recording.model, recording.macs, recording.frozen_sample_macs, recording.batch_size, recording.side

    renewed = set(map(key, recordings))
    return replace(profile, cuts=(*(old for old in profile.cuts if key(old) not in renewed), *recordings))


class _CpuTimed:
    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work
        self.calls, self.cpu_s = 0, 0.0

    def __call__(self) -> None:
        began = time.process_time()
        self._work()
        self.calls, self.cpu_s = self.calls + 1, self.cpu_s + time.process_time() - began
