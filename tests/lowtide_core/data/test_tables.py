import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from lowtide.config.experiment_file import load_experiment
from lowtide_core.data import partitions
from lowtide_core.data.datasets import DataUnavailable
from lowtide_core.data.examples import Scale
from lowtide_core.data.location import stage_location
from lowtide_core.data.notes import data_notes
from lowtide_core.data.scaling import undo_scaling
from lowtide_core.data.schema import infer_schema
from lowtide_core.data.settings import Data
from lowtide_core.errors import Refused
from tests.support import run_tiny
from tests.support.learning.data_files import partitions_of, read

CLEAN = "area,rooms,roof,price\n50.5,2,flat,1200.5\n80.25,3,tiled,2100.75\n120,5,flat,3000.25\n"
INPUTS = [[50.5, 2, 1, 0], [80.25, 3, 0, 1], [120, 5, 1, 0]]
PRICES = [[1200.5], [2100.75], [3000.25]]


def save(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def series(values, hours=None, house=""):
    hours = range(len(values)) if hours is None else hours
    times = (np.datetime64("2024-03-01T00:00") + np.timedelta64(hour, "h") for hour in hours)
    return "".join(f"{house}{at},{value}\n" for at, value in zip(times, values, strict=True))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN + "Total,10,,6301.5", "utf-8"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n"), "utf-16"),
        (CLEAN.replace(",", ";").replace(".", ","), "cp1252"),
        (CLEAN.replace("\n", "\r"), "utf-8"),
        (CLEAN.replace(",", " , ").replace("\n", "\n\n,,,\n"), "utf-8"),
        ("Sales of 2024\nExported by,Ann\n\n" + CLEAN + CLEAN.split("\n")[0], "utf-8"),
        (CLEAN.replace("1200.5", '"1,200.5"').replace("flat", '"flat"').replace("price", "Price"), "utf-8"),
        ("".join(f"{n or ''},{line},\n" for n, line in enumerate(CLEAN.splitlines())), "utf-8"),
        ("sale_id,date," + CLEAN.strip().replace("\n", "\n7,31.01.2024,"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_examples(tmp_path, text, encoding):
    train = read(save(tmp_path / "a.csv", text, encoding), target=("price",)).train
    assert (train.inputs.tolist(), train.labels.tolist()) == (INPUTS, PRICES)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("80.25", "", "line 3: the empty cell in the column 'area' .*data.missing"),
        ("2100.75", "#DIV/0!", "line 3: '#DIV/0!' in the column 'price' .*missing"),
        ("80.25", "8O", "line 3: '8O' in the column 'area' is not a number"),
        ("80.25", "inf", "line 3: 'inf' in the column 'area' is not a number"),
        ("80.25", "80,25", "line 3: there are more cells than the 4 columns"),
        (",flat,3000.25\n", "", "line 4: there are 2 cells for 4 columns"),
        ("2100.75", '"2100.75', "line 3: a quotation mark is left open"),
        ("rooms", "area", "two columns named 'area'"),
        ("price", "prices", "no column 'price'. Did you mean 'prices'"),
        ("area,rooms,roof,price\n", "", "line 1: there is no row of names"),
        (CLEAN, "area,price\n", "no rows below its header"),
        (CLEAN, "PK\3\4", "a spreadsheet"),
    ],
)
def test_a_fault_is_refused_with_its_line(tmp_path, old, new, cause):
    with pytest.raises(Refused, match=rf"a\.csv.*{cause}"):
        read(save(tmp_path / "a.csv", CLEAN.replace(old, new)), target=("price",))


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    os.truncate(save(tmp_path / "a.csv", CLEAN), (1 << 30) + 1)
    with pytest.raises(Refused, match="over the limit of 1024 MiB"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(("missing", "areas"), [("skip", [50.5, 120]), ("fill", [50.5, 85.25, 120])])
def test_missing_values_are_skipped_or_filled_on_request(tmp_path, missing, areas):
    file = save(tmp_path / "a.csv", CLEAN.replace("80.25", "NA"))
    assert read(file, target=("price",), missing=missing).train.inputs[:, 0].tolist() == areas


def test_a_last_column_of_names_is_the_class_and_any_other_target_must_be_named(tmp_path):
    own = read(save(tmp_path / "a.csv", "petal,kind\n1,wren\n2, kite\n3,wren"))
    assert (own.names, own.train.labels.tolist()) == (("kite", "wren"), [1, 0, 1])
    with pytest.raises(Refused, match=r"area, rooms, roof, price.*data\.target"):
        read(save(tmp_path / "b.csv", CLEAN))


def test_whole_amounts_never_become_classes_unasked(tmp_path):
    file = save(tmp_path / "a.csv", "x,watts\n1,310\n2,3694\n3,1200")
    with pytest.raises(Refused, match=r'from 310 to 3694.*data\.task = "regression"'):
        partitions_of(file, target=("watts",))
    assert partitions_of(file, target=("watts",), task="regression").info().classes == 1
    assert partitions_of(file, target=("watts",), task="classification").data.class_names == ("310", "1200", "3694")


@pytest.mark.parametrize(("cell", "cause"), [("${}.50", "line 2: .*Move the unit"), ("no. {}", "30 different values")])
def test_text_that_is_no_class_is_refused_as_a_target(tmp_path, cell, cause):
    with pytest.raises(Refused, match=cause):
        read(save(tmp_path / "a.csv", "x,y\n" + "".join(f"{n},{cell.format(n)}\n" for n in range(30))))


def test_devices_files_agree_on_columns_categories_and_scale(tmp_path):
    save(tmp_path / "h-10.csv", "y,roof,year\n30.5,tiled,2023\n30.5,tiled,2023")
    save(tmp_path / "h-2.csv", "year,roof,y\n2021,flat,10.5\n2021,flat,10.5")
    save(tmp_path / "test.csv", "roof,year,y\nflat,2025,60.5")
    parts = partitions_of(tmp_path, 2, partition="local", target=("y",))
    found = [parts.partition(0, 0), parts.partition(1, 0), parts.held_out("test", 0)]
    assert [each.inputs[0].tolist() for each in found] == [[-1, 1, 0], [1, 0, 1], [3, 1, 0]]
    assert [each.labels[0, 0] for each in found] == [-1, 1, 4]

    model = torch.nn.Linear(3, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 0, 0]])
    undo_scaling(model, parts.data, torch.float32)
    assert model(torch.tensor([[2023.0, 0, 1]])).item() == 30.5


def test_a_device_scales_by_its_own_rows_where_the_coordinator_has_none(tmp_path):
    given = Data(partition="local", target=("y",), features=("a", "b"))
    sent = infer_schema(given, 1, needs_device_files=False, as_images=True).for_devices()
    assert (sent.input_scale, sent.target_scale) == (None, None)
    file = save(tmp_path / "a.csv", "b,y,a\n5,100,2\n5,300,4")
    own = partitions.Partitions(replace(sent.read_from(str(file)), held_out=None), 1, 0, True).partition(0, 0)
    assert own.inputs.tolist() == [[-1, 0], [1, 0]]
    assert own.target_scale.undone(own.labels).tolist() == [[100], [300]]


def test_a_real_devices_refusal_keeps_the_cell_to_itself(tmp_path):
    file = save(tmp_path / "a.csv", "a,y\n1,2\nAnn Lee,3")
    data = Data(str(file), partition="local", target=("y",), features=("a",), task="regression")
    given = infer_schema(replace(data, dataset="sample"), 1, needs_device_files=False, as_images=True)
    with pytest.raises(Refused, match="line 3: the cell in the column 'a' is not a number"):
        partitions.Partitions(given.read_from(data.dataset), 1, 0, True).partition(0, 0)


def test_a_column_names_the_devices_and_sizes_the_fleet(tmp_path):
    file = save(tmp_path / "a.csv", "site,x,label\n" + "pi-10,1,a\npi-2,2,b\npi-2,2,b\n" * 5)
    experiment = load_experiment(None, {"data.dataset": str(file), "data.device_column": "site"})
    assert (experiment.data.partition, experiment.fleet.devices) == ("local", 2)
    parts = partitions_of(file, 2, partition="local", device_column="site")
    assert [parts.partition(index, 0).labels.tolist() for index in range(2)] == [[1] * 8, [0] * 4]
    assert parts.data.shape == (1,)


def test_a_functions_data_frames_share_their_categories(tmp_path):
    code = "import pandas\ndef load(device): return pandas.DataFrame({'roof': ['ab'[device]] * 5, 'y': [0.5] * 5})"
    parts = partitions_of(save(tmp_path / "own.py", code), 2, partition="local")
    assert [parts.partition(index, 0).inputs[0].tolist() for index in range(2)] == [[1, 0], [0, 1]]


def test_windows_follow_time_and_span_no_gap(tmp_path):
    hours = [hour for hour in reversed(range(30)) if hour != 5]
    file = save(tmp_path / "a.csv", "time,kw\n" + series(hours, hours))
    own = read(file, target=("kw",), window=2, horizon=2)
    assert own.train.inputs[:4, :, 0].tolist() == [[0, 1], [1, 2], [6, 7], [7, 8]]
    assert own.train.labels[:3].tolist() == [[2, 3], [3, 4], [8, 9]]
    assert own.test.labels[:, 0].tolist() == [24, 25, 26, 27, 28]
    assert own.train.labels.max() == 23


def test_several_series_in_one_file_are_not_taken_for_one(tmp_path):
    text = "house,time,kw\n" + series(range(10), house="a,") + series(range(100, 110), house="b,")
    file, settings = save(tmp_path / "a.csv", text), {"target": ("kw",), "window": 1}
    with pytest.raises(Refused, match=r"line 12: .*data\.device_column"):
        read(file, **settings)
    assert read(file, device_column="house", **settings).test.labels.ravel().tolist() == [8, 9, 108, 109]


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("day", "20041231 20050101 20050102 20050103 20050104"),
        ("month", "1949-11 1949-12 1950-01 1950-02 1950-03"),
        ("month", "Nov-2004 Dec-2004 Jan-2005 Feb-2005 Mar-2005"),
        ("when", "2004Q3 2004Q4 2005Q1 2005Q2 2005Q3"),
        ("createdAt", "1700000000 1700000060 1700000120 1700000180 1700000240"),
        ("Date,Time", "2024-03-01,22:00 2024-03-01,23:00 2024-03-02,0:00 2024-03-02,1:00 2024-03-02,2:00"),
        ("Time,Date", "22.00.00,30/03/2024 23.00.00,30/03/2024 00.00.00,31/03/2024 01.00.00,31/03/2024"),
        ("date,hour", "2024-03-01,22 2024-03-01,23 2024-03-02,0 2024-03-02,1 2024-03-02,2"),
        ("month,year", "11,2004 12,2004 1,2005 2,2005 3,2005"),
    ],
)
def test_a_series_with_the_newest_row_first_is_forecast_forwards(tmp_path, header, times):
    rows = [f"{at},{n}\n" for n, at in enumerate(times.split())]
    own = read(save(tmp_path / "a.csv", f"{header},kw\n" + "".join(reversed(rows))), target=("kw",), window=1)
    assert own.train.labels[:2, 0].tolist() == [1, 2]
    assert not any(feature.categories for feature in own.columns.encoding)


def test_amounts_are_not_taken_for_times_and_file_order_is_noted(tmp_path):
    file = save(tmp_path / "a.csv", "response_time,kw\n" + "".join(f"{45000 - n},{n}\n" for n in range(6)))
    data = partitions_of(file, target=("kw",), window=1).data
    assert [feature.name for feature in data.encoding] == ["response_time", "kw"]
    assert list(data_notes(data, 1)) == [
        f"No column of times was found in {file}, so file order is taken as time order."
    ]


def test_a_column_that_the_first_file_lacks_is_refused(tmp_path):
    save(tmp_path / "a.csv", "p,y\n1,0.5")
    save(tmp_path / "b.csv", "p,q,y\n1,2,0.5")
    with pytest.raises(Refused, match=r"a\.csv has no column 'q', which .*b\.csv has"):
        partitions_of(tmp_path, 2, partition="local")


@pytest.mark.parametrize("names", [("housing_train", "housing_test"), ("TrainSet", "ValSet"), ("all", "my-test")])
def test_a_test_file_is_not_trained_on_whatever_else_its_name_says(tmp_path, names):
    save(tmp_path / f"{names[0]}.csv", "p,y\n1,0.5\n2,1.5")
    save(tmp_path / f"{names[1]}.csv", "p,y\n3,9.5")
    assert load_experiment(None, {"data.dataset": str(tmp_path)}).data.partition == "iid"
    parts = partitions_of(tmp_path)
    assert (parts.data.target_scale.mean, parts.held_out("test", 0).labels.tolist()) == ((1,), [[17]])


def test_files_beyond_the_fleet_are_noted_and_several_test_sets_refused(tmp_path):
    for name in ("a", "test-bench", "val-d-isere"):
        save(tmp_path / f"{name}.csv", "p,y\n1,0.5")
    [note] = data_notes(partitions_of(tmp_path, 2, partition="local").data, 2)
    assert "has data for 3 devices and the run has 2" in note
    for name in ("a_test", "b_test"):
        save(tmp_path / f"{name}.csv", "p,y\n1,0.5")
    with pytest.raises(Refused, match="both named as test sets"):
        partitions_of(tmp_path, 2, partition="local")


def test_a_large_offset_costs_no_precision(tmp_path):
    file = save(tmp_path / "a.csv", "p,y\n1700000001,1000000000.25\n1700000003,1000000000.75")
    data = partitions_of(file).data
    train = stage_location(data, 0).open_as(data).train
    assert (train.inputs.tolist(), train.labels.tolist()) == ([[-1], [1]], [[-1], [1]])
    assert train.inputs.dtype == train.labels.dtype == np.float32
    undo_scaling(model := torch.nn.Identity(), data, torch.float32)
    assert model(torch.tensor([[1700000003]])).item() == 1000000000.75


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_takes_and_gives_values_beyond_its_range(dtype):
    model = torch.nn.Linear(1, 1, bias=False, dtype=dtype)
    torch.nn.init.ones_(model.weight)
    undo_scaling(model, Data(shape=(1,), input_scale=Scale((1e5,), (1e4,)), target_scale=Scale((1e6,), (1e4,))), dtype)
    assert model(torch.tensor([[120_000.0]])).item() == 1_020_000
    assert model(torch.zeros(1, 1, dtype=dtype)).item() == 900_000


def test_without_a_table_the_run_says_so_and_points_categories_to_the_encoding(tmp_path):
    given = Data(partition="local", target=("y",), features=("roof",))
    sent = infer_schema(given, 1, needs_device_files=False, as_images=True)
    assert "each device standardises by its own rows" in next(data_notes(sent, 1))
    file = save(tmp_path / "a.csv", "roof,y\nflat,1\ntiled,2")
    with pytest.raises(Refused, match=r"line 2: the cell in the column 'roof' .*data\.encoding"):
        partitions.Partitions(sent.read_from(str(file)), 1, 0, True).partition(0, 0)


def test_a_device_with_other_tables_stays_out_and_one_without_is_sent_its_partition(tmp_path):
    parts = partitions_of(save(tmp_path / "a.csv", CLEAN), target=("price",))

    def check(name):
        partitions.Partitions(parts.data.read_from(str(tmp_path / name)), 1, 0, True).check_copy(parts.digest())

    check("a.csv")
    np.savez(tmp_path / "old.npz", x=INPUTS, y=PRICES[::-1])
    for name in ("missing.csv", "old.npz"):
        with pytest.raises(DataUnavailable):
            check(name)
    for text in (CLEAN.replace("50.5", "51"), "other,columns\n1,2"):
        with pytest.raises(Refused, match='partition = "local"') as refusal:
            check(save(tmp_path / "own.csv", text).name)
        assert not isinstance(refusal.value, DataUnavailable)


def test_the_first_of_several_inputs_may_have_one_value_for_each_example(tmp_path):
    np.savez(tmp_path / "own.npz", x_kind=[0, 1, 2], x_size=np.ones((3, 2)), y=[0, 1, 0])
    assert [each.shape for each in partitions_of(tmp_path / "own.npz").info().inputs] == [(), (2,)]


def test_whole_numbers_of_several_files_are_not_blamed_on_one(tmp_path):
    save(tmp_path / "a.csv", "x,y\n1,310")
    save(tmp_path / "b.csv", "x,y\n1,3694")
    with pytest.raises(Refused, match=r"a\.csv and 1 other table\(s\) has 2 different"):
        partitions_of(tmp_path, 2, partition="local")


def test_json_lines_of_text_are_tokenised(tmp_path):
    lines = [json.dumps({"text": text, "label": label}) for text, label in (("ab", "x"), ("b", "y"))]
    own = read(save(tmp_path / "a.jsonl", "\n".join(lines)), max_length=2)
    assert (own.names, own.info.shape, own.train.inputs[0, 1]) == (("x", "y"), (2,), own.train.inputs[1, 0])


@pytest.mark.parametrize("mode", ["fa-d", "centralized"])
def test_unscaled_columns_train_and_the_error_is_in_the_users_unit(tmp_path, mode):
    rng = np.random.default_rng(0)
    year, kw = rng.integers(2000, 2025, 400), rng.random(400)
    cost = 90_000 + 400 * (year - 2000) + 9000 * kw + rng.choice([-300, 300], 400)
    np.savetxt(tmp_path / "a.csv", np.c_[year, kw, cost], delimiter=",", header="year,kw,cost", comments="")
    data = {"data.dataset": str(tmp_path / "a.csv"), "data.target": "cost"}
    summary = run_tiny(tmp_path / "run", data | {"mode": mode, "training.epochs": 5, "training.metrics": ["mae"]})
    assert 250 < summary.metrics["mae"] < 900  # always predicting the mean gives over 3,000
