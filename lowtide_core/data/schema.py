"""Infers, on the coordinator, the sample shape and the classes that every device must agree on."""

from collections.abc import Iterator
from dataclasses import replace

from lowtide_core.data.datasets import MAX_CLASSES, Shape
from lowtide_core.data.location import DataLocation, local_data, stage_location
from lowtide_core.data.readers.labels import is_number
from lowtide_core.data.settings import DEFAULT_HELD_OUT, Data
from lowtide_core.errors import require


def locations(data: Data, devices: int) -> Iterator[DataLocation]:
    """All the data that the coordinator has."""
    for stage in range(len(data.datasets)):
        if data.partition != "local":
            yield stage_location(data, stage)
        else:
            held = local_data(data, stage, devices)
            yield from (location for location in (held.test, *held.devices) if location)


def infer_schema(data: Data, devices: int, *, needs_device_files: bool, as_images: bool) -> Data:
    """The settings with their gaps filled in. `as_images` puts channels first, as the built-in models want them."""
    if data.is_built_in and not data.stages:
        return data
    if data.partition == "local":
        data = _infer_local(data, devices, needs_device_files)
    shape, highest = data.shape, 0
    names: set[str] = set()
    numbered = None
    for location in locations(data, devices):
        dataset = location.open(data.shape)
        own = _channels_first(dataset.info.shape) if as_images else dataset.info.shape
        if not shape or (not data.shape and (shape[0], own) == (1, (3, *shape[1:]))):  # colour wins over grey
            shape = own
        names |= set(dataset.names)
        if not dataset.names:
            numbered, highest = location, max(highest, dataset.classes - 1)
    require(
        shape and (names or numbered or data.classes or data.class_names),
        "The coordinator has none of the devices' data. Set data.shape, and data.classes or data.class_names; "
        "or set data.dataset to a test set.",
    )
    if data.class_names:
        return replace(data, shape=shape)
    if all(map(is_number, names)):
        highest = max([highest, *map(int, names)])
        require(highest < MAX_CLASSES, f"The data has the class {highest}. List the classes as data.class_names.")
        return replace(data, shape=shape, classes=data.classes or highest + 1)
    require(
        numbered is None,
        f"{numbered and numbered.name} numbers its classes, and other files name theirs. "
        "List the names in the order of the numbers, as data.class_names.",
    )
    return replace(data, shape=shape, class_names=tuple(sorted(names)))


def _infer_local(data: Data, devices: int, needs_device_files: bool) -> Data:
    stages = [local_data(data, stage, devices) for stage in range(len(data.datasets))]
    for name, held in zip(data.datasets, stages, strict=True):
        require(
            not needs_device_files or len(held.devices) == devices,
            f'With partition = "local", {name} must be a folder with an .npz file or a subfolder for each of the '
            f"{devices} devices, and it has {len(held.devices)}. Set data.dataset or fleet.devices to match.",
        )
    if all(held.test for held in stages):
        return data
    require(
        not data.validation,
        'With partition = "local", data.validation is taken from the coordinator\'s test set, and it has none.',
    )
    return replace(data, held_out=data.held_out or DEFAULT_HELD_OUT)


def _channels_first(shape: Shape) -> Shape:
    if len(shape) == 3 and shape[2] <= 4 < shape[0]:
        return (shape[2], *shape[:2])
    return (1, *shape) if len(shape) == 2 else shape
