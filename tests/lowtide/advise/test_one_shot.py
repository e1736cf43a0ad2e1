import pytest

import lowtide
from lowtide.advise.one_shot import one_shot_lines
from lowtide.advise.question import Question, answer

SETTINGS = {"rounds": 30, "fleet.grids": 500, "selection.strategy": "random"}


def test_the_advice_agrees_with_the_ledgers_of_both_runs(tmp_path):
    advice = answer(Question(None, SETTINGS)).one_shot
    plain, once = (
        lowtide.replay(None, settings, out=tmp_path / name, train=False).summary.grams["total"]
        for name, settings in {"plain": SETTINGS, "once": {"fleet.grids": 500, "recipe": "one-shot"}}.items()
    )
    assert advice.grams == pytest.approx(once, rel=0.15)
    assert advice.times_less == pytest.approx(plain / once, rel=0.25)
    assert "changes the model" in "".join(one_shot_lines(advice))


def test_a_one_shot_experiment_is_set_against_plain_training():
    found = answer(Question(None, {"recipe": "one-shot"}))
    assert found.one_shot == answer(Question()).one_shot
    assert found.advice.scenario.rounds == 20
    assert "one-shot" in found.left_out[0]


def test_the_arguments_of_the_random_features_do_not_reach_the_plain_model():
    found = answer(Question(None, {"recipe": "one-shot", "model.args": {"features": 64, "hidden": [10]}}))
    assert found.one_shot.features == 64
    assert found.advice.scenario.model_bytes == pytest.approx(4 * (785 * 10 + 11 * 10), rel=0.02)


def test_the_advice_says_why_one_shot_does_not_fit():
    assert "no epsilon" in answer(Question(None, {"privacy.clip": 1, "privacy.noise": 1})).one_shot.problem
