"""The parts of a training step: the loss, the optimiser and the metrics."""
