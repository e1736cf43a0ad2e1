"""FedDyn (Acar et al., arXiv 2111.04263). Its proximal term is `training.proximal`, at half of alpha."""

import lowtide


class FedDyn(lowtide.Algorithm):
    needs_steps = True

    def __init__(self, alpha):
        self.alpha = alpha

    def local(self, model, extras, train, context):
        context.steps.correction = dict(context.state)  # minus the device's gradient where it last ended
        update = train(model)
        for name in context.parameters:
            context.state[name] = context.state.get(name, 0) + self.alpha * (update.tensors[name] - model[name])
        return update

    def aggregate(self, model, updates, context):
        mean = lowtide.average((update.tensors, 1) for update in updates)
        for name in context.parameters:
            change = (mean[name] - model[name]) * len(updates) / context.devices
            context.state[name] = context.state.get(name, 0) + change  # the paper's h, over minus alpha
            mean[name] += context.state[name]
        return mean
