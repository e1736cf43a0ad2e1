"""Battery figures, whose units and signs differ from one maker to the next."""

from device_agent.meters.base import Unreadable

CHARGING = "The battery is on a charger, so its current says nothing of the load. Unplug it, or use another meter."

_LEAST_MICROAMPS = 20_000  # no running device draws less, so a smaller figure is in milliamperes


def amperes(current: float) -> float:
    """It should be microamperes, negative when draining. Real devices break both rules, even in mid-run."""
    if current == 0:
        raise Unreadable("The battery reports no current. Use another meter.")
    return abs(current) / (1e6 if abs(current) >= _LEAST_MICROAMPS else 1e3)


def volts(voltage: float) -> float | None:
    """From volts, millivolts or microvolts. None if it is no battery's voltage in any of them."""
    return next((voltage / unit for unit in (1, 1e3, 1e6) if 2 <= voltage / unit <= 60), None)
