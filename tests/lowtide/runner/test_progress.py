import itertools
import os

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lowtide
from tests.support import TINY, read_csv

SMALL = TINY | {"data.samples_per_device": 10, "rounds": 3}


def first_two(fleet):
    return fleet.available[:2]


@pytest.mark.parametrize(
    ("function", "strategy"), [(lowtide.replay, "random"), (lowtide.replay, first_two), (lowtide.run, "random")]
)
def test_a_callback_hears_each_round_here_and_its_error_stops_the_run_resumably(tmp_path, function, strategy):
    heard, settings = [], SMALL | {"selection.strategy": strategy}

    def listen(round, grams):
        heard.append((round, grams, os.getpid()))
        if round.round == 1:
            raise OSError("the callback's own")

    with pytest.raises(OSError, match="the callback's own"):
        function(settings, out=tmp_path, workers=1, progress=listen, tensorboard=True)
    stopped = lowtide.read(tmp_path)
    assert stopped.summary.rounds == 2 and "progress function raised" in stopped.status().cause
    assert [event.step for event in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")] == [0, 1]

    result = function(settings, out=tmp_path, workers=1, progress=listen)
    rounds, grams, processes = zip(*heard, strict=True)
    assert list(rounds) == result.rounds and set(processes) == {os.getpid()}
    assert 0 < grams[0] < grams[1] < grams[2] <= result.summary.grams["total"] * (1 + 1e-9)

    board, rows = EventAccumulator(str(tmp_path / "tensorboard")).Reload(), read_csv(tmp_path / "rounds.csv")
    expected = {name: [float(row[name]) for row in rows] for name in ("accuracy", "loss", "grams_total")}
    expected["grams"] = list(itertools.accumulate(expected["grams_total"]))
    for name, values in expected.items():
        assert [event.step for event in board.Scalars(name)] == [0, 1, 2]
        assert [event.value for event in board.Scalars(name)] == pytest.approx(values)


def test_a_callback_with_the_wrong_parameters_is_refused_before_the_run(tmp_path):
    with pytest.raises(lowtide.Refused, match=r"progress\(round, grams\)"):
        lowtide.replay(SMALL, out=tmp_path / "run", progress=lambda round: None)
    assert not (tmp_path / "run").exists()
