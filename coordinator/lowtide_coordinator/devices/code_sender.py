"""The coordinator's side of code delivery."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.devices.record import DeviceRecord
from lowtide_core import hub
from lowtide_core.bundles import parts
from lowtide_core.bundles.archive import Bundle
from lowtide_core.bundles.contents import Contents
from lowtide_core.bundles.offer import BUNDLE, Binding, EntryPoint, Offer, sign
from lowtide_core.bundles.sources import required_packages
from lowtide_core.flower.app import PROJECT_FILE, App
from lowtide_core.learning.settings import LocalFiles, own_name
from lowtide_core.plugins import is_file_reference, split_reference
from lowtide_core.plugins.files import UserFile
from lowtide_core.plugins.objects import FOLDER, is_object_reference, stored_file
from lowtide_core.protocol.messages import Request, RunConfig
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.calls import Declined
from lowtide_core.runtime.coroutines import Coroutine, compute


@dataclass(frozen=True)
class RunCode:
    """The bundle of a run, ready to send."""

    offer: Offer
    archive: bytes = field(repr=False)
    sizes: dict[str, int]  # of its files
    left_out: dict[Path, str]  # see Contents

    @classmethod
    def of(cls, experiment: Experiment, config: RunConfig) -> Self | None:
        """None if devices need none of its code. Raises Refused if that cannot be sent."""
        wanted = parts.missing_parts(config, LocalFiles())
        if not (references := {part: name for part, name in code_references(experiment).items() if part in wanted}):
            return None
        contents = contents_of(experiment, references)
        objects = map(stored_file, filter(is_object_reference, references.values()))
        bundle = Bundle({**contents.read().files, **{f".{FOLDER}/{path.name}": path.read_bytes() for path in objects}})
        archive, digest = bundle.pack()
        offer = Offer(digest, len(archive), {part: _entry_point(name, contents) for part, name in references.items()})
        return cls(offer, archive, {path: len(data) for path, data in bundle.files.items()}, contents.left_out)


@dataclass(frozen=True)
class CodeSender:
    """Answers devices that ask for the run's code."""

    code: RunCode
    testbed: str  # see Binding
    key_of: Callable[[str], bytes | None]  # a device's, or None if it was not enrolled to accept code

    def answer(
        self, request: Request, body: Coroutine[Blob], device: DeviceRecord, run: str, config: RunConfig
    ) -> Coroutine[Blob]:
        """With the bundle, or with an offer of it that is good for this device and this run alone."""
        if (key := (yield from compute(lambda: self.key_of(device.name)))) is None:
            raise Declined(f"the testbed has not enrolled {device.name} with --accept-code")
        if request.payload is not None or not isinstance(given := (yield from body), bytes):
            raise Declined("the request is too long")
        if request.subject == BUNDLE:
            if given != self.code.offer.digest:
                raise Declined("the coordinator now has another bundle")
            return self.code.archive
        settings = parts.packed_config(config, device.device_index)
        return sign(self.code.offer, Binding(self.testbed, device.name, run, settings, given), key)


def code_references(experiment: Experiment) -> dict[str, str]:
    """What the settings name for each part that may be a user's. A pretrained model is not code, and is never sent."""
    if experiment.flower.app:
        return {parts.FLOWER_APP: str(Path(experiment.flower.app).resolve() / PROJECT_FILE)}
    functions = filter(own_name, (experiment.training.loss or "", *experiment.training.metrics))
    named = {
        parts.WORKLOAD: experiment.workload.name,
        parts.ALGORITHM: experiment.algorithm.name,
        parts.MODEL: None if hub.is_pretrained(experiment.model.name) else experiment.model.name,
        parts.ENVIRONMENT: experiment.reinforcement.environment,
    } | {parts.FUNCTION + own_name(reference): reference for reference in functions}
    return {part: reference for part, reference in named.items() if reference}


def contents_of(experiment: Experiment, references: dict[str, str]) -> Contents:
    data, flower = experiment.data, experiment.flower
    contents = App.read(Path(flower.app)).contents(flower.config) if flower.app else Contents()
    places = [Path(place).resolve() for place in (*data.datasets, data.dir) if place and Path(place).is_absolute()]
    arguments = {parts.WORKLOAD: experiment.workload.args, parts.ALGORITHM: experiment.algorithm.args}
    arguments[parts.MODEL] = experiment.model.args
    for part, reference in references.items():
        if (file := _file_of(reference)) is not None:
            contents.add_code(file, _texts(arguments.get(part)), places)
    for pattern in experiment.code.include:
        contents.include(pattern)
    return contents


def _file_of(reference: str) -> UserFile | None:
    is_file = is_file_reference(reference) and not is_object_reference(reference)
    return UserFile.read(split_reference(reference)[0]) if is_file else None


def _entry_point(reference: str, contents: Contents) -> EntryPoint:
    if is_object_reference(reference):
        return EntryPoint("", reference, ("cloudpickle",), "{}.{}".format(*sys.version_info))
    if Path(reference).name == PROJECT_FILE:  # its packages are those of another interpreter
        return EntryPoint(Path(reference).relative_to(contents.root).as_posix())
    if (file := _file_of(reference)) is None:
        return EntryPoint("", reference)
    name = split_reference(reference)[1]
    return EntryPoint(file.path.relative_to(contents.root).as_posix(), name, required_packages(file, name))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
