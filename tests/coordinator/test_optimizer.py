import numpy as np
import pytest
import safetensors.numpy
import torch

from lowtide_coordinator.aggregation.optimizer import Aggregation, ServerOptimizer
from lowtide_core.errors import Refused
from lowtide_core.learning.tensors import ModelSpec, TensorSpec, average
from lowtide_core.learning.workloads.interface import Update
from tests.support.simulation import World, model_hash


def model(weights, variance=1.0, batches=0):
    return {"weights": np.array(weights, "f4"), "variance": np.array([variance], "f4"), "batches": np.array(batches)}


def aggregate(settings, current, updates, sent=None, state=None):
    tensors = TensorSpec.all_of(current)
    spec, state = ModelSpec(tensors[:1], tensors[1:]), {} if state is None else state
    merged = average((update.tensors, update.weight) for update in updates)
    return ServerOptimizer(settings).step(current, sent or current, merged, state, spec)


def history(settings, changes, start=0.0):
    """The model to train and the output model after each round, in which one device moves the model by that change."""
    current, state = model([start]), {}
    for round, change in enumerate(changes):
        trained = model(current["weights"] + change, variance=0.1**round, batches=round)
        current = aggregate(settings, current, [Update(trained, 1)], state=state)
        state = safetensors.numpy.load(safetensors.numpy.save(state))
        yield current, ServerOptimizer(settings).output(current, state)


def weights(settings, changes):
    return [current["weights"][0] for current, _ in history(settings, changes)]


def test_the_defaults_give_the_weighted_mean_to_the_last_bit():
    sent, one, other = (model(values) for values in np.random.default_rng(0).standard_normal((3, 1000)))
    merged = aggregate(Aggregation(), sent, [Update(one, 3), Update(other, 7)])
    assert merged["weights"].tobytes() == average([(one, 3), (other, 7)])["weights"].tobytes()


def test_the_average_weighs_by_samples_and_keeps_counters_whole():
    mean = average([(model([1], 2, 10), 100), (model([5], 10, 21), 300)])
    assert (mean["weights"], mean["variance"], mean["batches"]) == (4, 8, 18)
    assert (mean["weights"].dtype, mean["batches"].dtype) == (np.float32, np.int64)


def test_what_a_codec_lost_on_the_way_down_stays_out_of_the_model():
    assert aggregate(Aggregation(), model([1.0]), [Update(model([3.25]), 1)], sent=model([1.25]))["weights"] == 3


@pytest.mark.parametrize("nesterov", [False, True])
def test_momentum_follows_torch(nesterov):
    changes, parameter = [1.0, -0.5, 2.0, 0.0], torch.zeros(1, requires_grad=True)
    optimizer = torch.optim.SGD([parameter], lr=0.5, momentum=0.9, nesterov=nesterov, foreach=False)
    settings = Aggregation(learning_rate=0.5, momentum=0.9, nesterov=nesterov)
    for change, weight in zip(changes, weights(settings, changes), strict=True):
        parameter.grad = torch.tensor([-change])
        optimizer.step()
        assert weight == pytest.approx(parameter.item())


def test_the_learning_rate_falls_evenly_and_then_stays():
    assert weights(Aggregation(decay_rounds=2, decay_to=0.5), [4.0] * 4) == [4, 7, 9, 11]


def test_adam_follows_algorithm_2_of_reddi_et_al():
    changes, x, m, v = [0.02, -0.01, 0.5], 0.0, 0.0, 1e-6
    for change, weight in zip(changes, weights(Aggregation("adam"), changes), strict=True):
        m, v = 0.9 * m + 0.1 * change, 0.99 * v + 0.01 * change**2
        x += 0.01 * m / (v**0.5 + 1e-3)
        assert weight == pytest.approx(x, rel=1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_falling_variance_is_never_pushed_below_zero(optimizer):
    settings = Aggregation(optimizer, learning_rate=3, momentum=0.9, averaging=0.9)
    for round, (current, output) in enumerate(history(settings, [1.0] * 6)):
        assert current["variance"] == pytest.approx(0.1**round)
        assert output["variance"] > 0 and output["batches"] == round


def test_the_output_model_is_a_running_average_that_forgets_the_untrained_one():
    models = list(history(Aggregation(averaging=0.3), [-96.0, 4.0, 4.0], start=100))
    assert [current["weights"][0] for current, _ in models] == [4, 8, 12]
    assert [output["weights"][0] for _, output in models] == pytest.approx([4, 7, 10.5])


def test_momentum_and_error_feedback_survive_crashes(tmp_path):
    settings = {"aggregation.momentum": 0.5, "aggregation.averaging": 0.5, "compression.download": "blocks:8"}
    settings |= {"compression.upload": "rotated:1"}

    def final(name, settings, crashing):
        (tmp_path / name).mkdir()
        world = World(tmp_path / name, strategy="planned", settings=settings).start()
        for round in (2, 4, 6) if crashing else ():
            world.run(until=lambda round=round: world.round == round)
            for party in list(world.nodes):
                world.crash(party, downtime_s=1)
        return model_hash(world.run())

    undisturbed = final("calm", settings, crashing=False)
    assert final("crashes", settings, crashing=True) == undisturbed
    assert final("forgetful", settings | {"compression.error_feedback": False}, crashing=False) != undisturbed


@pytest.mark.parametrize("settings", [{"momentum": 1}, {"averaging": 1}, {"learning_rate": 0}])
def test_constants_that_cannot_converge_are_refused(settings):
    with pytest.raises(Refused, match=next(iter(settings))):
        Aggregation(**settings)
