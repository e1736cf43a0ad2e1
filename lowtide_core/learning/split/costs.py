"""What one training costs at one cut, and on whose grid."""

import math
from dataclasses import dataclass

from lowtide_core.accounting import units
from lowtide_core.accounting.cost import WorkSize
from lowtide_core.accounting.link import Link
from lowtide_core.accounting.power import DevicePower
from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.learning.split.cut import Cut

_REQUEST_BYTES, _RESPONSE_BYTES = 105, 75  # around each batch and its reply: the topic, the headers, the PUBACK


@dataclass(frozen=True)
class ServerCost:
    """With the server's PUE."""

    joules: float = 0.0  # for the tail
    download_joules: float = 0.0
    idle_joules: float = 0.0  # while it waits for the device
    seconds: float = 0.0  # for the tail, where that was recorded


@dataclass(frozen=True)
class CutCost:
    """The energy of one training at one cut, on the device, the network and the server."""

    cut: int
    joules: float  # for the head
    server: ServerCost
    upload_joules: float = 0.0  # and its downloads, where the receiver pays
    waiting_joules: float = 0.0  # the device's, while the server works
    supply_joules: float = 0.0  # lost in its charger, for the head and the wait

    @property
    def device_joules(self) -> float:
        return self.joules + self.upload_joules + self.waiting_joules + self.supply_joules

    @property
    def parts(self) -> tuple[float, float, float, float]:
        """Joules for the device, the server, the network and the idle server."""
        network_joules = self.upload_joules + self.server.download_joules
        return self.device_joules - self.upload_joules, self.server.joules, network_joules, self.server.idle_joules

    def server_joules(self, *, bill_idle: bool) -> float:
        return self.server.joules + self.server.download_joules + (self.server.idle_joules if bill_idle else 0.0)

    def grams(self, device_grams_per_kwh: float, server_grams_per_kwh: float, *, bill_idle: bool) -> float:
        device = units.grams(self.device_joules, device_grams_per_kwh)
        return device + units.grams(self.server_joules(bill_idle=bill_idle), server_grams_per_kwh)


def count_batches(work_size: WorkSize) -> int:
    return math.ceil(work_size.epochs * math.ceil(work_size.samples / work_size.batch_size))


def bytes_up(cut: Cut, work_size: WorkSize, codec: UpdateCodec) -> int:
    """Every batch of one training, and the head's update."""
    batches = 0 if cut.last else count_batches(work_size)
    crossing = cut.up_bytes(round(work_size.passes)) + (batches - 1) * cut.generator_bytes
    return crossing + batches * _REQUEST_BYTES + cut.codec(codec).update_bytes


def bytes_down(cut: Cut, work_size: WorkSize, codec: UpdateCodec) -> int:
    """The head, and every batch's gradients."""
    batches = 0 if cut.last else count_batches(work_size)
    crossing = cut.down_bytes(round(work_size.passes)) + (batches - 1) * cut.generator_bytes
    return crossing + batches * _RESPONSE_BYTES + cut.codec(codec).model_bytes


def whole_cost(
    cut: Cut,
    work_size: WorkSize,
    codec: UpdateCodec,
    head_joules: float,
    server: ServerCost,
    link: Link,
    power: DevicePower | float,
) -> CutCost:
    """Under the accounting of Savazzi et al., `power` is only the device's idle watts."""
    up, down = bytes_up(cut, work_size, codec), bytes_down(cut, work_size, codec)
    if not isinstance(power, DevicePower):
        return CutCost(cut.number, head_joules, server, link.upload_joules(up), power * server.seconds)
    traffic = link.whole_joules("upload", up, 1, power.efficiency) + link.whole_joules(
        "download", down, 1, power.efficiency
    )
    waiting = power.awake_watts * server.seconds
    return CutCost(
        cut.number, head_joules, server, traffic, waiting, (head_joules + waiting) * (1 / power.efficiency - 1)
    )
