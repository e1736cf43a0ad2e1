import functools
from statistics import fmean

from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_core.accounting.cost import Cost
from lowtide_core.accounting.link import Link
from lowtide_core.learning.split.costs import CutCost, ServerCost, bytes_down, whole_cost
from lowtide_core.learning.split.cut import Cut, Splittable
from lowtide_profiles.cuts import head_cost, tail_cost
from lowtide_profiles.profile import Profile

# With ResNet-152 unsplit, the waiting server of Frohlich et al. took 0.3964 kWh, and their client 1.4136.
IDLE_SHARE = 0.28
IDLE_COVERS = "the waiting server, with its PUE"


class CutCosts:
    """What the coordinator knows of each cut's cost: its own side, and a typical device's."""

    def __init__(self, resolved: ResolvedExperiment) -> None:
        self._resolved, self._work_size = resolved, resolved.workload.work_size
        self.cuts = resolved.workload.provide(Splittable).cuts()
        self.typical_samples = resolved.workload.spec.samples or 1000  # devices with their own data have not said yet
        self._recordings = [recording for profile in resolved.profiles for recording in profile.cuts]
        self.server = functools.lru_cache(maxsize=4096)(self._server)  # asked for at every cut, in every training

    def tail(self, cut: Cut, samples: int) -> Cost:
        whole = self._resolved.server_training(samples)
        return tail_cost(self._recordings, self._work_size(samples), cut, whole, self._resolved.config.pue)

    def head(self, cut: Cut, samples: int, profile: Profile) -> Cost:
        size = self._work_size(samples)
        return head_cost(profile.cuts, size, cut, self.cuts[-1], profile.cost(size))

    def head_joules(self, cut: Cut, samples: int) -> float:
        """The mean over the fleet's profiles."""
        return fmean(self.head(cut, samples, profile).joules or 0 for profile in self._resolved.profiles)

    def idle(self, cut: Cut, samples: int) -> Cost:
        """One device's share of the server's wait. A round's devices work side by side, so they share one."""
        resolved, watts = self._resolved, self._resolved.experiment.split.server_idle_watts
        if watts is None:
            joules, meter = IDLE_SHARE * self.head_joules(cut, samples), f"{IDLE_SHARE} of a device's energy"
        else:
            heads = (self.head(cut, samples, profile) for profile in resolved.profiles)
            seconds = fmean(head.seconds for head in heads) / resolved.experiment.selection.per_round
            joules, meter = watts * seconds, "split.server_idle_watts"
        return Cost(resolved.config.pue * joules, 0.0, "modelled", meter, IDLE_COVERS)

    def on(self, profile: Profile) -> list[CutCost]:
        """Every cut of a typical training, as a device with that profile and the fleet's link sees it."""
        samples, codec, link = self.typical_samples, self._resolved.codec, self._resolved.link

        def cost(cut: Cut) -> CutCost:
            head, server = self.head(cut, samples, profile), self.server(cut, samples, link)
            size, power = self._work_size(samples), self._resolved.assumed_power(profile)
            joules = head.as_recorded(self._resolved.config.accounting).joules or 0.0
            return whole_cost(cut, size, codec, joules, server, link, power or profile.idle_watts)

        return list(map(cost, self.cuts))

    def typical(self) -> list[CutCost]:
        """The mean over the fleet's profiles."""
        keys = ("joules", "upload_joules", "waiting_joules", "supply_joules")
        return [
            CutCost(each[0].cut, server=each[0].server, **{key: fmean(getattr(c, key) for c in each) for key in keys})
            for each in zip(*map(self.on, self._resolved.profiles), strict=True)
        ]

    def _server(self, cut: Cut, samples: int, link: Link) -> ServerCost:
        tail, size = self.tail(cut, samples), bytes_down(cut, self._work_size(samples), self._resolved.codec)
        download_joules = 0.0 if link.receiver_pays else link.download_joules(size, self._resolved.config.pue)
        return ServerCost(tail.joules or 0.0, download_joules, self.idle(cut, samples).joules or 0.0, tail.seconds)
