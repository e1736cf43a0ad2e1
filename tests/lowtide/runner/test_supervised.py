"""Users' code that exits, crashes or never returns ends its run with the cause."""

import asyncio
import json
import re

import pytest

import lowtide
from tests.support import TINY, read_csv, run_tiny
from tests.support.faulty import EVALUATING, FAULTS, TRAINING, fault_code, model_file


@pytest.mark.parametrize(
    ("command", "workers", "fault", "when"),
    [
        (lowtide.replay, 1, "hard-exit", TRAINING),
        (lowtide.replay, 1, "exit", EVALUATING),
        (lowtide.replay, 2, "exit", TRAINING),
        (lowtide.replay, 2, "segfault", TRAINING),
        (lowtide.replay, 2, "loop", TRAINING),
        (lowtide.run, 1, "exit", TRAINING),
        (lowtide.run, 2, "hard-exit", TRAINING),
        (lowtide.run, 1, "segfault", EVALUATING),
    ],
    ids={TRAINING: "training", EVALUATING: "evaluating"}.get,
)
def test_a_run_fails_with_the_cause_and_records_it(tmp_path, command, workers, fault, when):
    settings, out = TINY | {"model.name": model_file(tmp_path, fault_code(fault), when)}, tmp_path / "run"
    with pytest.raises(lowtide.Failed, match=FAULTS[fault][1]):
        command(None, settings, out=out, workers=workers)
    assert json.loads((out / "summary.json").read_text())["status"] == "failed"
    activities = {row["activity"] for row in read_csv(out / "ledger.csv")}
    assert (command, when) != (lowtide.run, EVALUATING) or "training" in activities  # the work before it is kept


def test_a_comparison_outlives_models_that_crash_as_they_are_built_and_as_they_train(tmp_path):
    models = []
    for fault, when in (("segfault", "True"), ("hard-exit", TRAINING)):
        (tmp_path / fault).mkdir()
        models.append(model_file(tmp_path / fault, FAULTS[fault][0], when))
    cells = lowtide.compare(None, TINY, vary={"model.name": [*models, "mlp"]}, out=tmp_path / "out", workers=2).cells
    assert [cell.status for cell in cells] == ["failed", "failed", "finished"]
    assert re.search(FAULTS["segfault"][1], cells[0].error) and re.search(FAULTS["hard-exit"][1], cells[1].error)


def test_the_timeout_is_the_experiments(tmp_path):
    settings = TINY | {"model.name": model_file(tmp_path, FAULTS["loop"][0]), "timing.timeout": "1s"}
    with pytest.raises(lowtide.Failed, match=r"no progress for [16] s.*timing\.timeout"):  # loading has longer
        lowtide.replay(None, settings, out=tmp_path / "run", workers=1)


def test_a_live_run_works_where_an_event_loop_is_running(tmp_path):
    async def cell():
        return lowtide.run(None, TINY, out=tmp_path / "run", workers=1)

    assert asyncio.run(cell()).summary.model_sha256 == run_tiny(tmp_path / "replay").model_sha256
