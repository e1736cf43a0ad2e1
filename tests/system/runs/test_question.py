import json
import re
import shutil

import pytest

from lowtide.advise.question import Question, answer, parse_size
from lowtide.advise.text import advice_lines, run_lines
from lowtide_core.errors import Refused
from tests.support import ROOT, TINY, lowtide, run_tiny

# Round-robin, so that the schedule is the same on every grid.
FIXED = {"selection.strategy": "round-robin", "rounds": 6}


@pytest.mark.parametrize("link", ["savazzi-wifi", "savazzi-lte", "wifi", "lte"])
@pytest.mark.parametrize("mode", ["fa", "fa-d", "cfa", "centralized"])
def test_a_real_runs_ledger_agrees_with_the_closed_form(tmp_path, mode, link):
    settings = FIXED | {"mode": mode, "rounds": 42, "fleet.link": link, "fleet.grids": 900, "server.grid": 300}
    settings |= {"data.samples_per_device": 500, "training.batch_size": 500, "consensus.observe_every": 100}
    summary = run_tiny(tmp_path, settings, "replay" if link == "wifi" else "dry-run")
    options = answer(Question(None, TINY | settings)).advice.options
    (closed,) = (option for option in options if (option.mode, option.link) == (mode, link))
    assert summary.grams["total"] == pytest.approx(closed.grams, rel=0.02 if "savazzi" in link else 0.06)
    if "savazzi" not in link:
        assert closed.grams_range == pytest.approx(summary.grams_range, rel=0.15)
        return
    assert summary.grams["communication"] == pytest.approx(closed.communication_grams, rel=0.02)
    computing = sum(summary.grams[activity] for activity in ("training", "sleep", "server"))
    assert computing == pytest.approx(closed.computing_grams, rel=0.02)


@pytest.mark.parametrize("mode", ["fa-d", "centralized"])
def test_reinforcement_learning_pays_for_its_observations_in_every_round(tmp_path, mode):
    pytest.importorskip("gymnasium")
    settings = FIXED | {"mode": mode, "fleet.grids": 900, "reinforcement.environment": "robot-grid"}
    settings |= {"data.samples_per_device": None, "accounting": "savazzi"}
    summary = run_tiny(tmp_path, settings, "dry-run")
    advice = answer(Question(None, TINY | settings)).advice
    closed = next(option for option in advice.options if option.mode == mode)
    assert advice.scenario.uploads == 6
    computing = sum(summary.grams[activity] for activity in ("training", "collection", "sleep", "server"))
    assert computing == pytest.approx(closed.computing_grams, rel=0.02)
    assert summary.grams["communication"] == pytest.approx(closed.communication_grams, rel=0.1)


@pytest.mark.parametrize(
    ("mode", "changes"),
    [
        ("fa-d", {}),
        ("fa-d", {"fleet.link": "lte", "server.pue": 1.1}),
        ("fa-d", {"fleet.grids": ["DE", "GB"], "server.grid": 50}),
        ("cfa", {"fleet.link": "nb-iot", "clock.start": "2024-07-01"}),
        ("centralized", {"fleet.grids": ["FR"], "server.pue": 2.0}),
    ],
)
@pytest.mark.parametrize(("accounting", "prefix"), [("physical", ""), ("savazzi", "savazzi-")])
def test_a_repriced_run_equals_a_new_run_with_those_prices(tmp_path, mode, changes, accounting, prefix):
    rates = {"fleet.up_mbps": 27, "fleet.down_mbps": 35, "fleet.round_trip_ms": 20}  # so that devices wait as long
    settings = FIXED | rates | {"mode": mode, "accounting": accounting}
    old = run_tiny(tmp_path / "old", settings, "dry-run")
    new = run_tiny(tmp_path / "new", settings | changes, "dry-run")
    run = answer(Question(str(tmp_path / "old"), changes)).run
    assert run.billed_grams["total"] == old.grams["total"]
    # Control messages carry the names of the link and the grid, so their lengths differ a little.
    for activity in ("total", "communication", "training", "sleep", "server", "wake", "supply"):
        assert run.grams.get(activity, 0) == pytest.approx(new.grams[activity], rel=2e-3)
    assert run.grams_by_link[prefix + changes.get("fleet.link", "wifi")] == pytest.approx(run.grams["total"])


@pytest.mark.parametrize("mode", ["fa-d", "fa", "cfa"])
def test_a_run_under_the_papers_accounting_is_repriced_near_a_physical_one(tmp_path, mode):
    settings = FIXED | {"mode": mode, "rounds": 30, "training.epochs": 5, "data.samples_per_device": 500}
    old = run_tiny(tmp_path / "old", settings | {"fleet.link": "savazzi-wifi"}, "dry-run")
    new = run_tiny(tmp_path / "new", settings, "dry-run")
    run = answer(Question(str(tmp_path / "old"), {"accounting": "physical"})).run
    assert run.billed_grams["total"] == old.grams["total"] > 4 * new.grams["total"]
    assert run.grams["total"] == pytest.approx(new.grams["total"], rel=0.12) and run.assumed_connections
    assert answer(Question(str(tmp_path / "old"), {"fleet.link": "wifi"})).run.grams == run.grams
    with pytest.raises(Refused, match="older accounting"):
        answer(Question(str(tmp_path / "new"), {"accounting": "savazzi"}))


def test_advice_on_the_worlds_mean_grid_has_its_wide_range():
    first = answer(Question(None, {"fleet.grids": "world"})).advice.options[0]
    assert first.grams_range[0] < first.grams / 5


def test_a_winner_is_named_only_where_it_wins_nine_draws_in_ten():
    close = answer(Question(rounds_by_mode={"centralized": 2000})).advice  # fa-d and cfa are level on Wi-Fi
    assert close.winner is None and "no mode clearly emits least" in close.sentence
    clear = answer(Question(None, {"fleet.link": "lte"}, rounds_by_mode={"centralized": 20000})).advice
    assert clear.winner == "fa-d" and clear.sentence.startswith("On lte, choose fa-d")


def test_a_run_is_repriced_for_another_link_after_its_trace_is_gone(tmp_path):
    (trace := tmp_path / "own.csv").write_text("time,value\n2024-01-01T00:00Z,360\n2024-02-01T00:00Z,360\n")
    summary = run_tiny(tmp_path / "run", FIXED | {"fleet.grids": str(trace)}, "dry-run")
    trace.unlink()
    found = answer(Question(str(tmp_path / "run"), {"fleet.link": "lte"}))
    assert found.run.grams["upload"] == pytest.approx(summary.grams["upload"] * 1.1 / 0.5)
    assert found.advice.scenario.device_grams_per_kwh == pytest.approx(360)
    with pytest.raises(Refused, match="Changing rounds needs a new run"):
        answer(Question(str(tmp_path / "run"), {"rounds": 9}))


def test_a_run_is_repriced_also_where_its_profile_is_gone(tmp_path):
    profile = shutil.copy(ROOT / "profiles" / "lowtide_profiles" / "devices" / "pixel-5.toml", tmp_path / "phone.toml")
    summary = run_tiny(tmp_path / "run", FIXED | {"fleet.profiles": str(profile)}, "dry-run")
    profile.unlink()
    found = answer(Question(str(tmp_path / "run"), {"fleet.link": "6tisch"}))
    assert found.run.grams["communication"] == pytest.approx(summary.grams["communication"] * 5.1 / 1.46, rel=0.01)
    assert found.advice is None and "phone.toml" in found.problem


def test_training_that_a_device_kept_private_stands_as_recorded_and_is_said_to(tmp_path):
    summary = run_tiny(tmp_path, FIXED | {"fleet.share_details": False}, "dry-run")
    run = answer(Question(str(tmp_path), {"fleet.grids": [0]})).run
    assert run.grams["total"] == pytest.approx(summary.grams["training"] / 0.75)  # with the charger's loss
    assert any(line.startswith("12 row(s) stand as recorded") for line in run_lines(run))


def test_an_experiment_that_selects_by_losses_gets_advice_without_training():
    advice = answer(Question(None, {"selection.strategy": "oort", "stop.loss": 0.2, "data.validation": 0.1})).advice
    assert advice.scenario.model_bytes == 4 * 199_210
    assert next(advice_lines(advice)).startswith("On wifi, choose")
    assert not re.search(r"\w_\w|\bbW\b|\bM\b", "\n".join(advice_lines(advice))), "a symbol of the paper's"


def test_a_split_experiment_also_gets_the_energy_of_its_cuts():
    assert answer(Question(None, {"mode": "split"})).cuts is not None
    assert answer(Question()).cuts is None


def test_the_command_answers_plain_numbers_in_json():
    numbers = (
        "--devices 30 --active 20 --rounds 29 --model-size 180kbit --data-size 6.2Mbit --device-joules 1.4 "
        "--server-joules 10 --sleep-joules 0.01 --grid 900 --link 10/50/100"
    )
    advice = json.loads(lowtide("advise", *numbers.split(), "--json").stdout)
    grams = {option["mode"]: option["grams"] for option in advice["options"] if option["link"] == advice["link"]}
    assert grams == pytest.approx({"centralized": 4.75875, "fa": 4.0944375, "fa-d": 3.6021625, "cfa": 0.464725})
    assert advice["best"] == "cfa"


def test_too_few_numbers_are_refused():
    with pytest.raises(Refused, match="also needs --data-size and --device-joules"):
        answer(Question(figures={"model_bytes": 5}))


def test_sizes_are_read_in_bits_or_bytes_and_never_guessed():
    assert [parse_size(text) for text in ("180 kbit", "1.08MB", "2KiB", "5")] == [22_500, 1.08e6, 2048, 5]
    with pytest.raises(Refused, match="is not a size"):
        parse_size("2Mb")


def test_the_advice_names_the_settings_that_it_leaves_out():
    settings = {"fleet.link": ["wifi", "nb-iot"], "fleet.dropout": 0.5, "selection.extra": 1}
    assert answer(Question(None, TINY | settings)).left_out == (
        "fleet.dropout",
        "all but the first of fleet.link",
        "selection.extra",
    )
    assert answer(Question(None, TINY)).left_out == ()
