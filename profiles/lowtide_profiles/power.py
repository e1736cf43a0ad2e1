"""A device's power beside its work, from its profile and the coefficients."""

from dataclasses import replace

from lowtide_core.accounting.coefficients import OVERRIDDEN, Coefficients
from lowtide_core.accounting.cost import WHOLE_DEVICE
from lowtide_core.accounting.power import DevicePower
from lowtide_profiles.profile import Profile


def power_of(profile: Profile, table: Coefficients) -> DevicePower:
    """A profile of the whole device knows its idle power better than the defaults do, but not better than the user."""
    power = DevicePower.typical(profile.hardware, table)
    if profile.scope not in WHOLE_DEVICE:
        return power
    power = power.with_efficiency(1.0) if profile.scope == "wall" else power
    is_set = table[f"{profile.hardware}_rest_watts"].source == OVERRIDDEN
    return power if is_set else replace(power, rest_watts=profile.idle_watts)
