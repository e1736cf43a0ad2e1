"""A device's side of code delivery: it asks for the run's code, checks it, and opens a learner on it."""

import contextlib
import functools
import importlib.util
import os
import secrets
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from device_agent.bundles.policy import CodePolicy, how_to_accept
from device_agent.config.device_config import DeviceConfig
from device_agent.runtime.learner import Learner
from device_agent.runtime.state import RunState
from lowtide_core import hub
from lowtide_core.bundles import parts
from lowtide_core.bundles.archive import check_path
from lowtide_core.bundles.offer import BUNDLE, MAX_OFFER_BYTES, NONCE_BYTES, OFFER, Binding, EntryPoint, Offer, verify
from lowtide_core.compression.update_codec import UpdateCodec
from lowtide_core.data.datasets import DATASETS, DataUnavailable
from lowtide_core.errors import Refused, require
from lowtide_core.files import cache_folder
from lowtide_core.learning.settings import LocalFiles, TaskConfig
from lowtide_core.learning.workloads import open_workload
from lowtide_core.packages import install_command
from lowtide_core.plugins import is_file_reference, split_reference
from lowtide_core.plugins.files import UserFile
from lowtide_core.protocol import records, topics
from lowtide_core.protocol.records import Blob
from lowtide_core.runtime.calls import Declined
from lowtide_core.runtime.coroutines import Cancelled, Coroutine, compute
from lowtide_core.runtime.machine import Machine

if TYPE_CHECKING:  # slow to import, and needed only in a run whose code is sent
    from device_agent.bundles.cache import BundleCache
    from device_agent.bundles.process import CodeProcess
    from device_agent.bundles.remote import CodeHost


class Delivery:
    """The code of one run on one device. The agent's own process reads it only as bytes."""

    def __init__(self, machine: Machine, device: DeviceConfig, run: RunState) -> None:
        self._machine, self._device, self._run = machine, device, run
        self._host: CodeHost | None = None
        self._closed = False

    def open_learner(self, traces: Callable[[], Coroutine[bool]]) -> Coroutine[Learner]:
        """No code is fetched if the device's own files and the graphs do. Raises Refused if the code cannot be run.

        `traces` asks whether the run's model, loss and metrics can come as graphs.
        """
        device, config, policy = self._device, self._run.config, self._device.code
        missing = [] if device.simulated_learner else parts.missing_parts(config, device.own)
        if policy and (replaced := parts.replaced_parts(config, device.own)):
            self._machine.notify(f"Running this device's own code, and not the testbed's, for: {', '.join(replaced)}.")
        if policy and any(map(parts.is_traced, missing)) and (yield from traces()):
            missing = [part for part in missing if not parts.is_traced(part)]
        offer = (yield from self._offer(policy)) if missing and policy else None
        if policy is None or offer is None or offer.entry_points.keys().isdisjoint(missing):
            return (yield from compute(functools.partial(self._open_own, missing)))
        from device_agent.bundles.cache import BundleCache
        from device_agent.bundles.flower import DeliveredClient
        from device_agent.bundles.frames import Frame, Opening
        from device_agent.bundles.remote import CodeHost, RemoteLearner, RemoteWorkload
        from lowtide_core.flower.app import find_python
        from lowtide_core.learning.workloads.flower import FlowerWorkload

        entry_points = {part: entry for part, entry in offer.entry_points.items() if part in missing}
        yield from compute(lambda: _check(entry_points, device.name))
        cache = BundleCache(policy.home / "bundles")
        if (yield from compute(lambda: cache.get(offer.digest))) is None:
            archive = yield from self._ask(BUNDLE, offer.digest, offer.size)
            yield from compute(lambda: cache.put(offer.digest, archive))
        if self._closed:
            raise Cancelled
        self._machine.notify(f"Running the testbed's bundle {offer.digest.hex()[:12]}, for: {', '.join(entry_points)}.")
        own = device.own
        if parts.FLOWER_APP in entry_points:
            python = yield from compute(lambda: find_python(device.own.flower_python, None, "flower_python"))
            own = replace(own, flower_python=python)
        host = self._host = CodeHost(functools.partial(self._start, policy, cache, offer.digest, own), policy)
        opening = Opening(parts.packed_config(config, self._run.device_index), own, entry_points, config.timeout_s)
        yield from compute(lambda: host.set_up(Frame("open", body=records.pack(opening))))
        local = yield from compute(lambda: open_workload(config.task_config.for_devices(), config.model_spec))
        algorithm, seed = config.algorithm.for_devices(), config.task_config.seed
        codec = UpdateCodec(algorithm.shared_spec(config.model_spec), config.compression, seed, algorithm.extras_bytes)
        if isinstance(local, FlowerWorkload):
            return Learner(replace(local, client=DeliveredClient(host.call)), codec)
        return RemoteLearner(RemoteWorkload(local, host), codec, algorithm)

    def close(self) -> None:
        """Ends the code's process, also in the middle of a training."""
        self._closed = True
        if self._host is not None:
            self._host.close()

    def _open_own(self, missing: list[str]) -> Learner:
        try:
            return self._device.open_learner(self._run.config)
        except Refused as error:
            if all(map(parts.is_traced, missing)) or self._device.code is not None:
                raise
            raise Refused(f"{error} {how_to_accept(self._device.name)}") from error

    def _offer(self, policy: CodePolicy) -> Coroutine[Offer | None]:
        """The offer is kept, so that a device which boots again needs no coordinator to go on."""
        run, settings = self._run, parts.packed_config(self._run.config, self._run.device_index)
        bound = functools.partial(Binding, policy.testbed, self._device.name, run.run, settings)
        with contextlib.suppress(Refused):
            return verify(run.code_offer[NONCE_BYTES:], bound(run.code_offer[:NONCE_BYTES]), policy.key)
        nonce = secrets.token_bytes(NONCE_BYTES)
        if not (signed := (yield from self._ask(OFFER, nonce, MAX_OFFER_BYTES))):
            return None
        offer = verify(signed, bound(nonce), policy.key)
        assert isinstance(signed, bytes)
        run.code_offer = nonce + signed
        return offer

    def _ask(self, subject: str, body: bytes, max_bytes: int) -> Coroutine[Blob]:
        try:
            calls, round = self._machine.calls, self._run.round
            return (yield from calls.call(topics.COORDINATOR, subject, round, body, max_bytes=max_bytes))
        except Declined as error:
            self._run.code_offer = b""  # so that a restart asks for the present one
            raise Refused(f"The run's code was refused or not sent: {error}.") from error

    def _start(self, policy: CodePolicy, cache: "BundleCache", digest: bytes, own: LocalFiles) -> "CodeProcess":
        from device_agent.bundles.flower import places_of
        from device_agent.bundles.process import CodeProcess

        if (bundle := cache.get(digest)) is None:
            raise Refused(f"The run's bundle in {cache.folder} is gone or damaged. Start the agent again.")
        config = self._run.config.task_config
        needed = [*_own_paths(own), *(places_of(str(own.flower_python)) if config.flower.app else ())]
        return CodeProcess(bundle, policy, needed, dict(_cached_files(config, own)))


def _check(entry_points: dict[str, EntryPoint], device: str) -> None:
    """Before anything is downloaded. To look for a top-level module imports nothing."""
    here = "{}.{}".format(*sys.version_info)
    for part, entry in entry_points.items():
        if entry.path:
            check_path(entry.path)
        require(
            entry.python in ("", here),
            f"The run's {part} is an object from Python {entry.python}, and {device} has {here}. Put it in a file.",
        )
    packages = {package for entry in entry_points.values() for package in entry.packages}
    lacking = sorted(name for name in packages if not (name.isidentifier() and importlib.util.find_spec(name)))
    require(
        not lacking,
        f"The run's code imports {', '.join(lacking)}, which {device} lacks. Run {install_command('PACKAGE')}, "
        "and start the agent again.",
    )


def _own_paths(own: LocalFiles) -> Iterator[Path]:
    for name in filter(None, (own.data, own.model, own.environment, own.workload, own.algorithm, own.tokenizer)):
        if is_file_reference(name):
            file = UserFile.read(split_reference(name)[0])
            yield from (file.path.parent, *file.sources)
        elif Path(name).is_absolute():
            yield Path(name)


def _cached_files(config: TaskConfig, own: LocalFiles) -> Iterator[tuple[str, Path]]:
    """Public downloads that the code's process finds in its own folder. The agent makes them, so that they last."""
    if hub.is_pretrained(own.model or "") or own.tokenizer:
        home = os.environ.get("HF_HOME") or Path.home() / ".cache" / "huggingface"
        if (models := Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub"))).is_dir():
            yield ".cache/huggingface/hub", models
    reads_cache = config.data.is_built_in and not (own.data or config.workload.name or config.reinforcement.environment)
    for name in set(config.data.datasets) if reads_cache else ():
        if not (folder := cache_folder() / name).is_dir():
            with contextlib.suppress(DataUnavailable):
                DATASETS.load_built_in(name).load(None)
        for file in folder.glob("*"):
            with contextlib.suppress(OSError):
                file.chmod(file.stat().st_mode | 0o044)  # a download is made private
            yield f"cache/{name}/{file.name}", file.absolute()
