"""What the queue needs to know of the enrolled devices."""

import dataclasses
import json
import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Self

from lowtide.service.queue import queue_folder
from lowtide.testbed.folder import Testbed
from lowtide_coordinator.storage.flags import first_few
from lowtide_core.bundles import parts
from lowtide_core.errors import Refused
from lowtide_core.files import write_atomically
from lowtide_core.learning.settings import LocalFiles
from lowtide_core.protocol import records
from lowtide_core.protocol.messages import RunConfig

ACCEPT_CODE = "accept_code"

_FILE = "devices.json"
_CONSENTS = (ACCEPT_CODE, "share_details", "share_data", "share_activations")


@dataclass(frozen=True)
class Fleet:
    """The devices in the order of their names, each with its tags, and with what its owner has agreed to."""

    tags: dict[str, tuple[str, ...]] = field(default_factory=dict)
    consents: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the keys of its join file that are true
    own_code: dict[str, tuple[str, ...]] = field(default_factory=dict)  # and those that name a copy on the device

    @classmethod
    def enrolled_in(cls, testbed: Testbed) -> Self:
        joins = testbed.enrolments()
        consents = {name: tuple(key for key in _CONSENTS if getattr(join, key)) for name, join in joins.items()}
        own_code = {name: tuple(key for key in parts.REPLACEABLE if getattr(join, key)) for name, join in joins.items()}
        return cls({name: join.tags for name, join in joins.items()}, consents, own_code)

    @classmethod
    def read(cls, testbed: Testbed) -> Self:
        """Whoever may not read the testbed's secrets gets what `serve` has published."""
        if os.access(testbed.accounts.path, os.R_OK):
            return cls.enrolled_in(testbed)
        try:
            return records.structure(json.loads((queue_folder(testbed) / _FILE).read_bytes()), cls)
        except OSError as error:
            raise Refused(f"{error.filename} cannot be read: {error.strerror}. `lowtide serve` writes it.") from error

    def without(self, consent: str, names: Iterable[str]) -> list[str]:
        """Those of these devices that were not enrolled with it."""
        return [name for name in names if consent not in self.consents.get(name, ())]

    def own_code_notes(self, config: RunConfig, names: Collection[str]) -> Iterator[str]:
        """A sentence for each part of the run's code that some of these devices replace with a file of their own."""
        for part in parts.missing_parts(config, LocalFiles()):
            if owners := [name for name in names if part in self.own_code.get(name, ())]:
                whom = first_few(owners, len(owners))
                yield f"The join file of {whom} names its own {part}, which runs there in place of this run's."

    def publish(self, testbed: Testbed) -> None:
        write_atomically(queue_folder(testbed) / _FILE, json.dumps(dataclasses.asdict(self)).encode())
