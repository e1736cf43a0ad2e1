"""What a mode predicts that it will send, against the closed form of Savazzi et al."""

import pytest

from lowtide.advise.closed_form import Scenario, footprint
from lowtide_coordinator.modes.base import Round
from lowtide_core.accounting.link import Link
from lowtide_core.protocol.topics import COORDINATOR
from tests.support.simulation import DEVICES, PARAMETERS, World

LINK, MODEL_BYTES = Link("own", 10, 50, 100), 4 * PARAMETERS


@pytest.mark.parametrize("name", ["fa", "fa-d", "cfa"])
def test_a_rounds_transfers_cost_what_the_closed_form_says(tmp_path, name):
    world = World(tmp_path, name, "round-robin", settings={"consensus.neighbours": 2}).start(COORDINATOR)
    transfers = world.nodes[COORDINATOR].machine.mode.transfers(Round(1, (2, 3), (0, 1), range(DEVICES)))
    per_joule = {"upload": 10e3 / 8, "download": 50e3 / 8, "peer": 100e3 / 8}  # bytes
    counted = [t for t in transfers if name != "cfa" or t.direction == "peer"]  # the paper has no final upload
    scenario = Scenario(DEVICES, 2, 1, MODEL_BYTES, MODEL_BYTES, 1, 1, 1, 0, 1, 1, pue=1, beta=0, neighbours=2)
    expected = footprint(scenario, name, LINK).communication_joules
    assert sum(t.size / per_joule[t.direction] for t in counted) == pytest.approx(expected)
