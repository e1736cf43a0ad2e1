import numpy as np
import pytest

from lowtide_core.learning import ridge


def problem(samples, features, noise, seed=0):
    rng = np.random.default_rng(seed)
    z, weight = rng.normal(3, 1, (samples + 2000, features)), rng.normal(size=(features, 2))
    y = z @ weight + 5 + noise * rng.normal(size=(len(z), 2))
    return z[:samples], y[:samples], z[samples:], y[samples:]


def test_the_solution_from_sums_is_that_of_least_squares_on_the_examples():
    z, y, _, _ = problem(50, 8, 1.0)
    found = ridge.solve(ridge.moments([(z[:7], y[:7]), (z[7:], y[7:])]), 50, penalty=0.3)
    rows = np.block([[z, np.ones((50, 1))], [np.sqrt(50 * 0.3) * np.eye(8), np.zeros((8, 1))]])
    expected = np.linalg.lstsq(rows, np.vstack([y, np.zeros((8, 2))]), rcond=None)[0]
    assert np.vstack([found.weight.T, found.bias]) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("samples", "noise"), [(30, 3.0), (60, 8.0), (500, 0.1), (500, 30.0)])
def test_the_penalty_from_the_sums_is_nearly_the_best_on_new_examples(samples, noise):
    z, y, new_z, new_y = problem(samples, 60, noise)
    means = ridge.moments([(z, y)])

    def error(penalty):
        found = ridge.solve(means, samples, penalty)
        return np.square(new_z @ found.weight.T + found.bias - new_y).mean()

    assert error(None) < 1.25 * min(map(error, np.logspace(-5, 2, 8)))


@pytest.mark.parametrize("samples", [1, 2, 40])
def test_constant_features_predict_the_mean(samples):
    targets = np.arange(samples, dtype=float)[:, None]
    found = ridge.solve(ridge.moments([(np.full((samples, 3), 0.7), targets)]), samples)
    assert np.full(3, 0.7) @ found.weight.T + found.bias == pytest.approx(targets.mean(), abs=1e-3)
