import pytest

from lowtide_core.errors import Failed
from tests.support import read_csv, run_tiny

FLEETS = {
    "fa-d": {},
    "fa": {"mode": "fa"},
    "fa-savazzi": {"mode": "fa", "fleet.link": "savazzi-wifi", "fleet.profiles": "raspberry-pi-4"},
    "two-grids": {"fleet.grids": ["FR", "PL"], "fleet.link": "savazzi-wifi"},
    "cfa": {"mode": "cfa", "fleet.grids": ["FR", "PL"]},
    "split": {"mode": "split", "model.name": "cnn"},
    "wake-lock": {"fleet.wake_lock": True},
}


@pytest.mark.parametrize("fleet", FLEETS)
def test_a_budget_is_kept_and_one_a_tenth_above_need_stops_nothing(tmp_path, fleet):
    def run(budget=None):
        settings = FLEETS[fleet] | {"rounds": 10} | ({"stop.grams": budget} if budget else {})
        return run_tiny(tmp_path / str(budget), settings, "dry-run")

    need = run().grams["total"]
    assert run(1.1 * need).rounds == 10
    assert 0.75 * 0.8 * need < run(0.8 * need).grams["total"] <= 0.8 * need


def test_probes_are_within_the_budget_and_in_rounds_csv(tmp_path):
    settings = {"selection.strategy": "cefl", "data.samples_per_device": 10}
    one_round = run_tiny(tmp_path / "one", settings | {"rounds": 1}).grams["total"]
    with pytest.raises(Failed, match="No round was run"):
        run_tiny(tmp_path / "none", settings | {"stop.grams": one_round / 2})
    assert not [row for row in read_csv(tmp_path / "none" / "ledger.csv") if row["activity"] == "evaluation"]
    for budget in (1.8 * one_round, 2.6 * one_round):
        total = run_tiny(tmp_path / str(budget), settings | {"stop.grams": budget}).grams["total"]
        in_rounds = sum(float(row["grams_total"]) for row in read_csv(tmp_path / str(budget) / "rounds.csv"))
        assert in_rounds == pytest.approx(total) and total <= budget
