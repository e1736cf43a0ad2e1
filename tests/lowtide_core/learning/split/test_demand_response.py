import pytest

from lowtide_core.errors import Refused
from lowtide_core.grid.readers.demand_response import Reduction, read_schedule, required_share

FIVE_PM = 1704214800  # date -ud 2024-01-02T17:00Z +%s
WINDOW = "2024-01-02T17:00Z,2024-01-02T19:00Z"


def read(tmp_path, text, options=""):
    (tmp_path / "dr.csv").write_text(text, encoding="utf-8")
    return read_schedule(f"{tmp_path / 'dr.csv'}{options}")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (f"start,end,reduction\n{WINDOW},0.6\n", ""),
        (f"start,end,reduction\n{WINDOW},60%\n", ""),
        (f"From,To,Reduction (%)\n{WINDOW},60\n", ""),
        (f"start,end,reduction (%)\n{WINDOW},60 %\n", ""),
        (f"id,start,end,share\n7,{WINDOW},0.6\n", ""),
        ("\ufeffstart;end;reduction\r\n2024-01-02 18:00;2024-01-02 20:00;0,6\r\n", "#tz=Europe/Berlin"),
    ],
)
def test_a_window_reads_the_same_however_it_is_typed(tmp_path, text, options):
    assert read(tmp_path, text, options) == [Reduction(FIVE_PM, FIVE_PM + 7200, 0.6)]


@pytest.mark.parametrize(
    "text",
    [
        "Start Date,Start Time,End Date,End Time,Reduction\n2024-01-02,17:00,2024-01-03,02:00,60%",
        "EndDate,StartDate,EndTime,StartTime,Reduction\n2024-01-03,2024-01-02,02:00,17:00,60%",
        "Date,From,To,Reduction\n2024-01-02,17:00,02:00,60%",
        "Window,Reduction\n2024-01-02 17:00 - 02:00,60%",
    ],
)
def test_a_window_may_end_on_the_next_day(tmp_path, text):
    assert read(tmp_path, text, "#tz=UTC") == [Reduction(FIVE_PM, FIVE_PM + 9 * 3600, 0.6)]


def test_headings_alone_schedule_nothing(tmp_path):
    assert read(tmp_path, "start,end,reduction\n") == []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"start,end,reduction\n{WINDOW},60\n", "line 2: the reduction '60' is not a share"),
        (f"start,end,reduction\n{WINDOW},0.5\n{WINDOW},\n", "line 3"),
        (f"start,end,reduction\n{WINDOW},160%\n", "'160%'"),
        ("start,end,reduction\n2024-01-02 17:00,2024-01-02 19:00,0.6\n", "#tz="),
        ("start,end,reduction\n2024-01-02T19:00Z,2024-01-02T17:00Z,0.6\n", "not after its start"),
        ("time,reduction\n2024-01-02T17:00Z,0.6\n2024-01-09T17:00Z,0.6\n", "start,end,reduction"),
        (f"start,end,reduction (kW)\n{WINDOW},0.5\n", "a power or an energy"),
        ("", "empty"),
    ],
)
def test_a_schedule_that_could_be_misread_is_refused(tmp_path, text, complaint):
    with pytest.raises(Refused, match=complaint):
        read(tmp_path, text)


def test_the_deepest_window_that_touches_the_work_applies():
    schedule = [Reduction(0, 10, 0.3), Reduction(5, 20, 0.6), Reduction(30, 40, 0.9)]
    assert [required_share(schedule, [span]) for span in ((0, 5), (4, 6), (20, 30), (25, 31))] == [0.3, 0.6, 0, 0.9]
