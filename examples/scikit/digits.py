"""Logistic regression in scikit-learn, on the handwritten digits that ship with it."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

import lowtide


class Digits(lowtide.Workload):
    def __init__(self, epochs=2):
        x, y = load_digits(return_X_y=True)
        self.x, self.y, self.test_x, self.test_y = x[300:] / 16, y[300:], x[:300] / 16, y[:300]
        self.epochs = epochs

    def initial(self, context):
        return {"coef": np.zeros((10, 64)), "intercept": np.zeros(10)}

    def train(self, model, context):
        own = slice(context.device, None, context.devices)
        estimator = classifier(model)
        for _ in range(self.epochs):
            estimator.partial_fit(self.x[own], self.y[own])
        return lowtide.Update({"coef": estimator.coef_, "intercept": estimator.intercept_}, len(self.y[own]))

    def evaluate(self, model, context):
        return {"accuracy": classifier(model).score(self.test_x, self.test_y)}


def classifier(model):
    estimator = SGDClassifier("log_loss", learning_rate="constant", eta0=0.1)
    estimator.classes_, estimator.coef_, estimator.intercept_ = np.arange(10), model["coef"], model["intercept"]
    return estimator
