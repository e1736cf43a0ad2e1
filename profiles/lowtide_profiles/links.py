"""The links of Savazzi et al. (arXiv 2206.10380). They are scenarios, not measurements.

For 6TiSCH and Wi-Fi the paper gives only the sidelink, which stands here for all three directions.
"""

from lowtide_core.accounting.link import Link
from lowtide_core.errors import Refused, suggestion

_SCENARIOS = Link("lte", 15, 25), Link("nb-iot", 25, 50), Link("6tisch", 20, 20, 20), Link("wifi", 100, 100, 100)
LINKS = {link.name: link for link in _SCENARIOS}


def load_link(name: str) -> Link:
    """A preset, or the user's own kbit/J as "UP/DOWN" or "UP/DOWN/SIDELINK"."""
    if name in LINKS:
        return LINKS[name]
    try:
        up, down, *side = (float(part) for part in name.split("/", 2))
    except ValueError:
        hint = suggestion(name, LINKS)
        raise Refused(f"There is no link '{name}'. {hint} Or give kbit/J as 'UP/DOWN/SIDELINK'.") from None
    return Link(name, up, down, *side)
