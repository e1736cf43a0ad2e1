import contextlib

from device_agent.meters import Energy, Meter, Place, Unreadable
from device_agent.meters.nvml import open_nvml
from device_agent.meters.rapl import Rapl


class RaplAndNvml(Meter):
    """The processors and one GPU together. They are the one pair of meters that do not overlap."""

    def __init__(self, place: Place, gpu: str = "") -> None:
        super().__init__(place)
        self._cpu, self._gpu = Rapl(place), open_nvml(place, gpu)
        self.scope = "gpu"
        self.covers = f"{self._cpu.covers}, and {self._gpu.covers}"
        self.shortest_s = self._gpu.shortest_s

    def start(self) -> None:
        self._cpu.start()
        try:
            self._gpu.start()
        except Unreadable:
            with contextlib.suppress(Unreadable):
                self._cpu.stop(0.0, 0.0)
            raise

    def stop(self, began: float, ended: float) -> Energy:
        try:
            cpu = self._cpu.stop(began, ended)
        finally:
            gpu = self._gpu.stop(began, ended)
        return Energy(cpu.joules + gpu.joules, f"{gpu.joules / (cpu.joules + gpu.joules):.0%} of it in the GPU")

    def watts(self) -> float:
        return self._cpu.watts() + (self._gpu.watts() or 0.0)


METER = RaplAndNvml
