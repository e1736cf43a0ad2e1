"""Gives a testbed's run the code that it sends to devices, and says what that is."""

import functools
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace

from lowtide.testbed.folder import Testbed
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_coordinator.devices.code_sender import CodeSender, RunCode
from lowtide_core.errors import Refused

_MAX_LISTED = 20


def with_code(
    resolved: ResolvedExperiment, testbed: Testbed, devices: Collection[str], notify: Callable[[str], None]
) -> ResolvedExperiment:
    """Raises Refused if the code cannot be sent, unless none of the run's devices would take it anyway."""
    accepting = any(join.accept_code for name, join in testbed.enrolments().items() if name in devices)
    try:
        code = RunCode.of(resolved.experiment, resolved.config)
    except Refused:
        if accepting:
            raise
        return resolved
    if code is None:
        return resolved
    for line in describe_bundle(code) if accepting else ():
        notify(line)
    return replace(resolved, code=CodeSender(code, testbed.authority_pem, functools.partial(_key_of, testbed)))


def _key_of(testbed: Testbed, device: str) -> bytes | None:
    accepts = device in testbed.devices() and testbed.enrolment(device).accept_code
    return bytes.fromhex(testbed.code_key(device)) if accepts else None


def describe_bundle(code: RunCode) -> Iterator[str]:
    files = [f"{path} ({size:,} bytes)" for path, size in code.sizes.items()]
    more = [f"and {len(files) - _MAX_LISTED:,} more"] * (len(files) > _MAX_LISTED)
    listed = ", ".join([*files[:_MAX_LISTED], *more]) or "only the names of installed code"
    yield f"Devices that accept code, and need the run's, are sent the bundle {code.offer.digest.hex()[:12]}: {listed}."
    for path, reason in sorted(code.left_out.items())[:_MAX_LISTED]:
        yield f"{os.path.relpath(path)!r} is not sent, because {reason}. If devices need it, name it in code.include."
