import base64
import contextlib
import html
import json
import re
import shutil
import sqlite3

import pytest
from PIL import Image
from typer.testing import CliRunner

from lowtide.cli import app
from lowtide.comparison.outcome import read_comparison
from lowtide.report import write_report
from lowtide_core.errors import Failed, Refused
from tests.support import read_csv, run_tiny


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.read_text(encoding="utf-8"))).split())


def figures(page):
    return set(re.findall(r'id="figure-([^"]+)"', page.read_text(encoding="utf-8")))


def test_every_figure_on_the_page_is_also_a_pdf_and_a_png_and_every_table_a_csv(finished):
    page = finished / "report.html"
    asked_for = {"accuracy-carbon", "carbon-by-activity", "training-emissions", "participation", "grid-by-hour"}
    assert figures(page) >= asked_for
    for name in figures(page):
        pdf = (finished / "figures" / f"{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/FontFile2" in pdf and b"/Type3" not in pdf
        with Image.open(finished / "figures" / f"{name}.png") as image:
            assert image.width == 1320 and len(image.getcolors(1 << 20)) > 20
    tables = set(re.findall(r'id="table-([^"]+)"', page.read_text(encoding="utf-8")))
    assert tables == {path.stem for path in (finished / "tables").iterdir()} >= {"carbon-to-accuracy", "devices"}


def test_every_link_holds_its_file_so_that_a_copied_page_is_whole(finished):
    page = (finished / "report.html").read_text(encoding="utf-8")
    links = re.findall(r'<a [^>]*href="data:[^,]*,([^"]*)" download="([^"]*)"', page)
    files = {path.name: path.read_bytes() for pattern in ("*/*.pdf", "*/*.csv") for path in finished.glob(pattern)}
    assert len(links) == page.count("<a ") and {name: base64.b64decode(data) for data, name in links} == files


def test_a_new_report_removes_the_files_of_the_last_and_none_of_the_users(finished, opened):
    for name in ("figures", "tables"):
        shutil.copytree(finished / name, opened / name)
    shutil.copy(finished / "report.html", opened)
    (opened / "figures" / "accuracy-carbon-2.png").write_text("the user's")
    write_report(opened)
    left = {path.name for path in opened.glob("*/*.*") if path.parent.name != ".work"}
    assert left == {"accuracy-carbon-2.png", "settings.csv", "versions.csv"}


def test_the_tables_agree_with_the_ledger_and_the_rounds(finished):
    ledger, rounds = read_csv(finished / "ledger.csv"), read_csv(finished / "rounds.csv")
    ledger = [entry for entry in ledger if entry["boundary"] == "extra"]
    activities = read_csv(finished / "tables" / "carbon-by-activity.csv")
    assert {row["activity"] for row in activities} == {entry["activity"] for entry in ledger}
    for row in activities:
        counted = sum(float(entry["grams"]) for entry in ledger if entry["activity"] == row["activity"])
        assert float(row["grams"]) == pytest.approx(counted)
    targets = read_csv(finished / "tables" / "carbon-to-accuracy.csv")
    assert targets
    for row in targets:
        first = next(n for n, round in enumerate(rounds, 1) if float(round["accuracy"]) >= float(row["accuracy"]))
        assert int(row["rounds"]) == first
        assert float(row["grams_total"]) == pytest.approx(sum(float(round["grams_total"]) for round in rounds[:first]))


def test_the_page_carries_the_runs_notes_and_admits_that_nothing_was_measured(finished):
    notes = json.loads((finished / "summary.json").read_text())["notes"]
    text = words(finished / "report.html")
    assert any("not real days" in note for note in notes) and all(note in text for note in notes)
    assert "None of it was measured" in text and "unfinished" not in text


def test_the_record_alone_is_enough_and_the_page_alone_can_be_asked_for(tmp_path):
    trace = tmp_path / "site.csv"
    hours = (f"2024-01-{day:02}T{hour:02}:00:00Z,{100 + 10 * hour}" for day in range(1, 9) for hour in range(24))
    trace.write_text("\n".join(["time,grams_per_kwh", *hours]))
    run_tiny(tmp_path / "run", {"fleet.grids": [str(trace)], "fleet.timezone": "UTC"}, kind="dry-run")
    trace.unlink()
    (tmp_path / "moved").mkdir()
    shutil.copy(tmp_path / "run" / "run.sqlite", tmp_path / "moved")
    page = write_report(tmp_path / "moved", figure_files=False)
    assert {"grid-by-round", "grid-by-hour", "carbon-by-round"} <= figures(page)
    assert "accuracy-carbon" not in figures(page) and "without training" in words(page)
    assert {path.name for path in page.parent.iterdir()} == {"run.sqlite", "report.html"}


def test_unknown_rows_are_announced_and_never_shown_as_zero(finished, tmp_path):
    shutil.copy(finished / "run.sqlite", tmp_path)
    with contextlib.closing(sqlite3.connect(tmp_path / "run.sqlite")) as database, database:
        database.execute(
            "UPDATE ledger SET grams = NULL, joules = NULL, source = 'unknown', note = 'the meter failed' "
            "WHERE activity = 'training'"
        )
    text = words(write_report(tmp_path))
    assert "8 ledger rows (training) is unknown" in text and "the meter failed" in text
    assert "Device training unknown" in text
    training = next(r for r in read_csv(tmp_path / "tables" / "carbon-by-activity.csv") if r["activity"] == "training")
    assert (training["grams"], training["unknown_rows"]) == ("", "8")


def test_devices_that_keep_their_details_are_said_to_be_left_out_of_the_grid_plots(tmp_path):
    run_tiny(tmp_path, {"fleet.share_details": False}, kind="dry-run")
    page = write_report(tmp_path, figure_files=False)
    assert "The grid and the hours of 6 devices are not in the record" in words(page)
    assert "training-emissions" in figures(page) and "grid-by-hour" not in figures(page)


@pytest.mark.parametrize(
    ("settings", "present", "absent"),
    [
        ({"mode": "fa"}, {"participation"}, set()),
        ({"mode": "cfa"}, {"consensus-distance-by-round", "accuracy-spread-by-round"}, set()),
        ({"mode": "centralized"}, {"carbon-by-activity"}, {"participation", "training-emissions"}),
        ({"mode": "split", "model.name": "lenet"}, {"participation"}, set()),
        ({"rounds": 1, "selection.strategy": "random", "fleet.grids": [0]}, {"carbon-by-activity"}, set()),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning:lowtide.report")
def test_every_kind_of_run_has_a_report(tmp_path, settings, present, absent):
    run_tiny(tmp_path, settings)
    found = figures(write_report(tmp_path, figure_files=False))
    assert found >= {"accuracy-carbon", *present} and not found & absent


def test_a_run_without_rounds_says_so(opened):
    text = words(write_report(opened))
    assert "its coordinator was killed" in text and "0 of 4 rounds" in text and not figures(opened / "report.html")


def test_a_comparison_gives_mean_and_deviation_over_seeds_in_the_order_that_was_asked_for(compared):
    rows = read_csv(compared / "tables" / "results.csv")
    assert [row["selection.strategy"] for row in rows] == ["random", "ca-cs"]
    a, b = (json.loads((compared / f"random-{seed}" / "summary.json").read_text())["grams"]["total"] for seed in (0, 1))
    assert float(rows[0]["grams_total"]) == pytest.approx((a + b) / 2)
    assert float(rows[0]["grams_total_sd"]) == pytest.approx(abs(a - b) / 2**0.5)
    assert figures(compared / "report.html") >= {"accuracy-carbon", "carbon-to-accuracy", "participation-2"}
    comparison = read_comparison(compared)
    for verdict in comparison.cheapest, comparison.cheapest_to_target:
        assert "paired seeds" in verdict.sentence and verdict.sentence in words(compared / "report.html")


def test_a_comparison_owns_up_to_cells_that_failed_or_were_not_run(compared, hostile):
    assert "no result from 2 of 6 cells (1 not yet run)" in words(compared / "report.html")
    (missing,) = read_csv(compared / "tables" / "missing-cells.csv")
    assert missing["why"] == missing["selection.strategy"] == f"'{hostile}"


def test_the_command_prints_where_the_page_is(opened):
    assert CliRunner().invoke(app, ["report", str(opened)]).stdout == f"{opened / 'report.html'}\n"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("notes.txt", "", "holds neither a run"),
        ("run.sqlite", "not a database, " * 10, "cannot be read"),
        ("comparison.json", '{"format": 1}', "comparison.json: The key 'vary' is missing"),
    ],
)
def test_a_folder_that_is_no_run_is_refused_and_left_as_it_was(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(Refused, match=cause):
        write_report(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_damaged_record_is_refused(finished, tmp_path):
    record = (finished / "run.sqlite").read_bytes()
    (tmp_path / "run.sqlite").write_bytes(record[:4096].ljust(len(record), b"\0"))
    with pytest.raises(Refused, match="cannot be read"):
        write_report(tmp_path)


def test_a_failure_to_write_names_the_place(opened):
    (opened / "tables").write_text("a file of the user's")
    with pytest.raises(Failed, match="tables"):
        write_report(opened)
