import json
import math
import textwrap

import pytest
from typer.testing import CliRunner

import lowtide
from lowtide.cli import app
from lowtide.cli.comparison_display import table_lines
from lowtide_core.locks import locked
from tests.support import TINY, as_options, read_csv, run_tiny
from tests.support.learning.scripted import scripted

STRATEGIES = {"selection.strategy": ["random", "ca-fcs"]}


def strategy_file(path, body):
    path.write_text(f"import os\n\ndef STRATEGY(fleet):\n{textwrap.indent(body, '    ')}\n")
    return str(path)


def command(*arguments):
    return CliRunner().invoke(app, ["compare", *as_options(TINY), *map(str, arguments)])


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    return lowtide.compare(None, TINY, vary=STRATEGIES, seeds=2, out=tmp_path_factory.mktemp("compared"), workers=2)


def test_a_cell_is_the_run_that_replay_gives(compared, tmp_path):
    cell = compared.cells[3]
    alone = run_tiny(tmp_path, {"selection.strategy": "ca-fcs", "seed": 1})
    summary = compared.result(cell).summary
    assert (cell.settings, cell.seed) == ({"selection.strategy": "ca-fcs"}, 1)
    assert (summary.model_sha256, summary.grams["training"]) == (alone.model_sha256, alone.grams["training"])


def test_a_seed_gives_every_strategy_the_same_fleet_and_data(tmp_path):
    everyone = TINY | {"selection.per_round": 6, "rounds": 1, "data.partition": "labels"}
    vary = {"selection.strategy": ["random", "oort"]}
    comparison = lowtide.compare(None, everyone, vary=vary, seeds=2, out=tmp_path)
    runs = [comparison.result(cell).summary for cell in comparison.cells]
    first, second, third, fourth = [(run.model_sha256, run.grams["training"]) for run in runs]
    assert first == second and third == fourth
    assert first[0] != third[0] and first[1] != third[1]


def test_the_manifest_lists_every_cell_beside_its_folder(compared):
    manifest = json.loads((compared.folder / "comparison.json").read_text())
    assert (manifest["format"], manifest["vary"], manifest["seeds"]) == (1, STRATEGIES, [0, 1])
    assert len(manifest["cells"]) == 4
    for cell in manifest["cells"]:
        assert set(cell) == {"folder", "settings", "seed", "status", "error"} and cell["status"] == "finished"
        assert (compared.folder / cell["folder"] / "summary.json").is_file()


def test_a_row_has_the_mean_and_the_samples_deviation(compared):
    a, b = (compared.result(cell).summary.best_accuracy for cell in compared.cells[::2])
    mean, deviation = (a + b) / 2, abs(a - b) / math.sqrt(2)
    row = compared.rows[0]
    assert (row.best_accuracy.mean, row.best_accuracy.deviation) == pytest.approx((mean, deviation))
    line = list(table_lines(compared))[1]
    assert line.startswith("random") and f"{100 * mean:.1f} ± {100 * deviation:.1f}" in line


def test_a_cell_that_is_refused_fails_or_crashes_stops_no_other(tmp_path):
    raises = strategy_file(tmp_path / "raises.py", "raise KeyError('oops')")
    dies = strategy_file(tmp_path / "dies.py", "os.kill(os.getpid(), 9)")
    result = command(
        "--vary", f"selection.strategy={raises},{dies},randon,random", "--out", tmp_path / "o", "--no-train"
    )
    assert isinstance(result.exception, lowtide.Failed) and "3 of 4" in str(result.exception)
    cells = lowtide.read_comparison(tmp_path / "o").cells
    assert [cell.status for cell in cells] == ["failed", "failed", "failed", "finished"]
    for cell, cause in zip(cells, ["oops", "signal 9", "Did you mean 'random'"], strict=False):
        assert cause in cell.error and cause in result.stdout
    assert (tmp_path / "o" / "report.html").is_file()


def test_the_same_command_resumes_a_killed_cell_and_runs_no_finished_one_again(tmp_path):
    log, fuse = tmp_path / "log", tmp_path / "fuse"
    body = (
        f"if fleet.round == 2 and fleet.seed == 1 and os.path.exists({str(fuse)!r}): os._exit(3)\n"
        f"open({str(log)!r}, 'a').write(f'{{fleet.seed}}:{{fleet.round}} ')\n"
        "return fleet.draw(fleet.available, 2)"
    )
    settings = TINY | {"selection.strategy": strategy_file(tmp_path / "flaky.py", body)}
    fuse.touch()
    assert [cell.seed for cell in lowtide.compare(None, settings, seeds=2, out=tmp_path / "o").failed] == [1]
    fuse.unlink()
    log.unlink()
    again = lowtide.compare(None, settings, seeds=2, out=tmp_path / "o")
    assert set(log.read_text().split()) == {"1:2", "1:3"}
    unbroken = run_tiny(tmp_path / "unbroken", settings | {"seed": 1})
    assert again.result(again.cells[1]).summary.model_sha256 == unbroken.model_sha256


def test_a_failed_cell_starts_anew_once_its_file_is_mended_but_a_finished_one_is_kept(tmp_path):
    def compare(body):
        vary = {"selection.strategy": [strategy_file(tmp_path / "mine.py", body)]}
        return lowtide.compare(None, TINY, vary=vary, out=tmp_path / "o", train=False)

    assert compare("return 1 / 0").failed
    assert not compare("return [0]").failed
    with pytest.raises(lowtide.Refused, match="strategy file has changed"):
        compare("return [1]")
    assert not lowtide.read_comparison(tmp_path / "o").failed


def test_a_folder_that_holds_something_else_is_refused_and_left_alone(compared):
    before = (compared.folder / "comparison.json").read_bytes()
    with pytest.raises(lowtide.Refused, match="epochs was 1 and is now 2"):
        lowtide.compare(None, TINY | {"training.epochs": 2}, vary=STRATEGIES, out=compared.folder)
    with pytest.raises(lowtide.Refused, match="not a comparison's"):
        lowtide.compare(None, TINY, vary=STRATEGIES, out=compared.folder / compared.cells[0].folder)
    with locked(compared.folder / ".lock", ""), pytest.raises(lowtide.Refused, match="Another comparison"):
        lowtide.compare(None, TINY, vary=STRATEGIES, out=compared.folder)
    assert (compared.folder / "comparison.json").read_bytes() == before


def test_a_target_without_a_goal_is_refused_as_the_first_cell_ends_and_is_not_kept(tmp_path):
    with pytest.raises(lowtide.Refused, match="goal = "):
        lowtide.compare(None, scripted(test=["skill=1"]) | {"rounds": 1}, seeds=3, target=2, out=tmp_path, workers=1)
    assert len(lowtide.read_comparison(tmp_path).cells) == 1


@pytest.mark.parametrize(
    ("vary", "message"),
    [("selection.stratgy=a,b", r"selection\.strategy"), ("model.name=mpl,nn", "mlp"), ("mode=1,2", "should be text")],
)
def test_a_grid_in_which_no_cell_can_run_is_refused_before_anything_is_written(vary, message, tmp_path):
    with pytest.raises(lowtide.Refused, match=message):
        raise command("--vary", vary, "--seeds", 2, "--out", tmp_path / "o").exception
    assert not (tmp_path / "o").exists()


def test_more_seeds_join_the_same_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    one, two = (lowtide.compare(None, TINY, vary=STRATEGIES, seeds=n, train=False) for n in (1, 2))
    assert one.folder == two.folder and one.folder.parent == tmp_path / "runs"
    assert [row.seeds for row in two.rows] == [[0, 1], [0, 1]] and two.rows[0].best_accuracy is None


def test_a_report_that_is_there_is_written_again_when_its_comparison_grows(tmp_path, monkeypatch):
    monkeypatch.setattr("lowtide.api.write_report", (written := []).append)
    for seeds in (1, 2):
        lowtide.compare(None, TINY, seeds=seeds, out=tmp_path, train=False)
        (tmp_path / "report.html").touch()
    assert written == [tmp_path]


def test_the_carbon_to_a_chosen_target_is_that_of_the_rounds_until_it(compared):
    rounds = [read_csv(compared.folder / cell.folder / "rounds.csv") for cell in compared.cells[::2]]
    target = min(float(rows[1]["accuracy"]) for rows in rounds)
    ends = [next(n for n, row in enumerate(rows, 1) if float(row["accuracy"]) >= target) for rows in rounds]
    grams = [float(row["grams_total"]) for rows, end in zip(rounds, ends, strict=True) for row in rows[:end]]
    row = lowtide.read_comparison(compared.folder, target).rows[0]
    assert row.seeds_at_target == 2 and row.grams_to_target.mean == pytest.approx(sum(grams) / 2)


def test_the_table_has_both_totals_and_warns_of_mixed_accountings(tmp_path):
    mixed = lowtide.compare(None, TINY, vary={"fleet.link": ["wifi", "savazzi-wifi"]}, out=tmp_path, train=False)
    text, run = "\n".join(table_lines(mixed)), mixed.result(mixed.cells[0]).summary
    line = [line for line in text.splitlines() if line.startswith("wifi")][1].split()
    assert [float(line[n]) for n in (1, 3, 4)] == pytest.approx([*run.grams_range, run.wall.grams], rel=0.006)
    assert "Warning: These runs differ in their accounting" in text and not mixed.cheapest.beyond_noise


def test_json_output_is_one_object_and_the_target_is_kept_for_the_report(compared):
    options = "--seeds", 2, "--target-accuracy", "99%", "--out", compared.folder, "--json"
    printed = json.loads(command("--vary", "selection.strategy=random,ca-fcs", *options).stdout)
    assert [row["trainings"]["mean"] for row in printed["rows"]] == [8, 8]
    least = min(printed["rows"], key=lambda row: row["grams"]["total"]["mean"])
    assert printed["cheapest"]["settings"] == least["settings"] and printed["cheapest_to_target"]["settings"] is None
    assert "No variant reached 99%" in (compared.folder / "report.html").read_text(encoding="utf-8")
