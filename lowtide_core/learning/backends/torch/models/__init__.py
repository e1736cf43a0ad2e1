"""Models, one a file. Each has `build(shape, classes)`, which returns a module that gives class scores."""

from collections.abc import Callable

from lowtide_core.errors import require
from lowtide_core.plugins import Registry

MODELS: Registry[Callable[..., object]] = Registry("model", __name__, "build", "lowtide.models")


def image_shape(model: str, shape: tuple[int, ...], smallest: int) -> tuple[int, int, int]:
    require(
        len(shape) == 3 and min(shape[1:]) >= smallest,
        f"The model '{model}' takes images of at least {smallest} by {smallest}, with channels first, "
        f"but a sample has the shape {shape}. The model 'mlp' takes any shape.",
    )
    return shape[0], shape[1], shape[2]
