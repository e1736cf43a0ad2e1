import importlib.util

import numpy as np
import pytest

from lowtide.config.experiment_file import load_experiment
from lowtide.runner.handle import Observer
from lowtide.runner.runs import run_experiment
from lowtide_core.errors import Refused
from lowtide_core.learning.settings import LocalFiles, Model, Reinforcement, TaskConfig, Training
from lowtide_core.learning.tensors import split_groups
from lowtide_core.learning.workloads import build_workload, open_workload
from lowtide_core.protocol.arrays import pack_arrays, unpack_arrays
from lowtide_core.protocol.records import Malformed
from lowtide_core.runtime.policy import POLICIES, TESTBED
from tests.support import ROOT, read_csv

pytest.importorskip("gymnasium")

ENVIRONMENTS = '''
import gymnasium, numpy as np
from gymnasium import spaces

class Corridor(gymnasium.Env):
    """Action 6 goes on, and the third step pays 1. Action 5 ends the episode for 0.1."""
    observation_space, action_space, reward_threshold = spaces.Discrete(4), spaces.Discrete(2, start=5), 1

    def reset(self, seed=None):
        self.at = 0
        return 0, {}

    def step(self, action):
        if action == 5:
            return self.at, 0.1, True, False, {}
        self.at += 1
        return self.at, float(self.at == 3), self.at == 3, False, {}

class Camera(gymnasium.Env):
    """It never ends, and it draws each frame over the last."""
    observation_space, action_space = spaces.Box(0, 255, (80, 88, 3), np.uint8), spaces.Discrete(4)

    def reset(self, seed=None):
        self.frame = np.zeros((80, 88, 3), np.uint8)
        return self.frame, {}

    def step(self, action):
        self.frame += 1
        return self.frame, 1, False, False, {}
'''


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(ENVIRONMENTS)
    return f"{tmp_path}/own.py"


def learner(environment, model="mlp", epochs=1, **settings):
    training = Training(epochs, 20, 0.002, "adam")
    reinforcement = Reinforcement(environment, **{"steps": 20} | settings)
    return build_workload(TaskConfig(0, 2, model=Model(model), training=training, reinforcement=reinforcement), TESTBED)


def collected(workload, model, round=0, device_index=0, state=None):
    """A device's context, once it has explored with that model."""
    context = workload.context(round, device_index, state)
    workload.collect(model, context)
    return context


def initial(workload):
    return workload.initial(workload.context())


def same(one, other):
    return all(np.array_equal(one[name], other[name]) for name in one | other)


def run_example(out, settings, kind="replay", workers=1):
    return run_experiment(
        load_experiment(ROOT / "examples/robots.toml", settings), POLICIES[kind], out, Observer(), workers
    )


def test_values_converge_to_those_of_the_bellman_equation(own):
    import torch

    workload = learner(f"{own}:Corridor", epochs=30, steps=200, discount=0.5, target_updates=40)
    workload.train(initial(workload), collected(workload, initial(workload)))
    values = workload.torch_model().module(torch.eye(4)[:3]).detach().numpy()
    assert values == pytest.approx(np.array([[0.1, 0.25], [0.1, 0.5], [0.1, 1]]), abs=0.02)


@pytest.mark.parametrize("mode", ["fa", "fa-d", "cfa", "centralized"])
def test_every_mode_learns_and_records_the_collecting(own, tmp_path, mode):
    settings = {"mode": mode, "rounds": 4, "reinforcement.environment": f"{own}:Corridor", "reinforcement.steps": 60}
    small = {"fleet.devices": 3, "selection.per_round": 2, "reinforcement.target_updates": 5}
    summary = run_example(tmp_path / "run", settings | small)
    assert summary.final_accuracy == 1 and summary.grams["collection"] > 0
    dry = run_example(tmp_path / "dry", settings | small, "dry-run")
    assert dry.grams["collection"] == summary.grams["collection"]


def test_the_robots_find_the_shortest_way(tmp_path):
    run_example(tmp_path, {"rounds": 20})
    assert float(read_csv(tmp_path / "rounds.csv")[-1]["loss"]) == -52.5


def test_the_grid_pays_as_the_paper_says():
    from lowtide_core.learning.environments import robot_grid

    def walk(moves):
        grid = robot_grid.make()
        grid.reset()
        return [grid.step("urdl".index(move))[:3] for move in moves]

    assert [cell for cell, *_ in walk("ul")] == [0, 0]
    assert walk("dd")[-1] == (10, -80, False)
    assert walk("rrrddddddlll")[-1] == (30, 80, True)
    assert all(-6 <= reward <= 1 for _, reward, _ in walk("rrrrddddddlll")[:-1])


@pytest.mark.parametrize(("name", "shape", "actions"), [("CartPole-v1", (4,), 2), ("Blackjack-v1", (45,), 2)])
def test_gymnasiums_environments_train_and_repeat_exactly(name, shape, actions):
    workload = learner(name, episodes=2)
    assert (workload.spec.shape, workload.spec.classes) == (shape, actions)
    start, context = initial(workload), workload.context(0, 0)
    first, other, again = (workload.train(start, collected(workload, start, 30, d)).tensors for d in (0, 1, 0))
    assert same(first, again) and not same(first, other)
    assert workload.evaluate(first, context) == workload.evaluate(again, workload.context(5))
    assert workload.validate(first, context) == {} and workload.probe(first, context)["loss"] > 0


def test_camera_frames_are_kept_apart_and_an_episode_that_is_cut_short_is_not_terminal(own):
    workload = learner(f"{own}:Camera", "dqn", steps=4, episode_steps=3, episodes=1)
    context = collected(workload, initial(workload))
    steps = unpack_arrays(workload.export_data(context))
    assert steps["before"].shape == (4, 3, 80, 88) and not steps["terminal"].any()
    assert (steps["before"][:, 0, 0, 0].tolist(), steps["after"][:, 0, 0, 0].tolist()) == ([0, 1, 2, 0], [1, 2, 3, 1])
    assert workload.evaluate(workload.train(initial(workload), context).tensors, context) == {"samples": 1, "loss": -3}


def test_the_buffer_keeps_the_latest_steps_and_only_the_new_ones_are_uploaded():
    workload, state = learner("CartPole-v1", buffer=50), {"other": np.ones(1)}
    for round in range(3):
        context = collected(workload, initial(workload), round, state=state)
    upload = workload.export_data(context)
    assert len(state["buffer/actions"]) == 50 and "other" in state
    assert upload == workload.export_data(collected(workload, initial(workload), 2))
    assert workload.data_bytes(2, 0) == pytest.approx(len(upload), abs=250)


def test_the_target_network_outlasts_a_round_until_it_is_due():
    workload = learner("CartPole-v1", target_updates=2)  # one update a round
    models, targets = [initial(workload)], []
    state = collected(workload, models[0]).state
    for round in range(3):
        models.append(workload.train(models[-1], workload.context(round, 0, state)).tensors)
        state = unpack_arrays(pack_arrays(state))
        targets.append(split_groups(state)["target"])
    assert all(same(target, models[round]) for target, round in zip(targets, (0, 0, 2), strict=True))


def test_exploration_falls_from_always_to_its_floor():
    settings = Reinforcement(exploration=0.2, exploration_rounds=10)
    assert [settings.exploration_in(round) for round in (0, 5, 10, 99)] == pytest.approx([1, 0.6, 0.2, 0.2])


@pytest.mark.parametrize(
    ("column", "spoil"),
    [
        ("actions", lambda a: a + 2),
        ("rewards", lambda a: a * np.nan),
        ("after", lambda a: a[1:]),
        ("terminal", np.int64),
    ],
)
def test_an_unsound_upload_is_malformed(column, spoil):
    workload = learner("CartPole-v1")
    upload = workload.export_data(collected(workload, initial(workload)))
    workload.check_data(upload)
    steps = unpack_arrays(upload)
    with pytest.raises(Malformed):
        workload.check_data(pack_arrays(steps | {column: spoil(steps[column])}))


@pytest.mark.parametrize("name", ["/tmp/a.py:Env", "a.py", "some_module:Env-v0"])
def test_a_name_from_the_network_that_could_load_code_is_not_used(name):
    with pytest.raises(Refused, match="--environment"):
        TaskConfig(0, 1, reinforcement=Reinforcement(name)).with_local_files(LocalFiles())


def test_a_device_with_another_environment_is_caught_before_it_trains(own):
    workload = learner(f"{own}:Corridor")

    def device(name):
        return open_workload(workload.config.with_local_files(LocalFiles(environment=name)), workload.spec)

    assert device(f"{own}:Corridor").prepare(0) == 20
    with pytest.raises(Refused, match="differs from the coordinator's"):
        device("MountainCar-v0").prepare(0)


@pytest.mark.parametrize(("name", "cause"), [("Pendulum-v1", "discrete actions"), ("CartPol-v1", "CartPole")])
def test_an_environment_that_cannot_be_learnt_is_refused(name, cause):
    with pytest.raises(Refused, match=cause):
        learner(name)


def test_a_buffer_that_would_not_fit_is_refused(own):
    with pytest.raises(Refused, match="limit of 1 GiB"):
        learner(f"{own}:Camera", buffer=50_000)


def test_without_gymnasium_the_cure_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(Refused, match="pip install gymnasium"):
        learner("robot-grid")
