"""The start of the child process: it gives up its privileges, and then serves the agent.

It imports only the standard library until then, because some of these calls bind only the thread that makes them, and
NumPy starts threads.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import stat
import struct
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

IS_ANDROID = hasattr(sys, "getandroidapilevel")
UNCONFINED = 77  # the exit status with which it refuses to go on

_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_PRIVATE = 0x1000, 0x4000, 0x40000
_CAPABILITY_VERSION_3 = 0x20080522
_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446  # on every architecture
_WRITE_FILE, _READ_FILE, _MAKE_AND_REMOVE, _REFER, _TRUNCATE = 0x2, 0x4, 0x1FF0, 0x2000, 0x4000


@dataclass(frozen=True)
class Confinement:
    """What the child may have. It is told on its standard input, as JSON."""

    channel: int  # descriptors: the socket to the agent, and the file for a traceback if it crashes
    traceback: int
    folder: str  # its own
    needed: list[str]  # what it must be able to reach: Python, Lowtide and the device's data
    join_file: str
    private: list[str]  # folders of which it should read only what is needed: the user's home and the agent's state
    memory_bytes: int
    user: tuple[int, list[int]] | None  # under root, the id to take and its groups, with the primary one first


def hide_memory() -> None:
    """Other processes of this user can then neither trace this one, nor read its memory or environment."""
    _libc("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)


def confine(limits: Confinement) -> None:
    import resource

    with contextlib.suppress(OSError):  # so that the kernel kills this process first, and not the agent
        Path("/proc/self/oom_score_adj").write_text("1000")
    if limits.user is not None:
        uid, groups = limits.user
        _make_reachable([limits.folder, *limits.needed], uid, groups)
        os.setgroups(groups)
        os.setresgid(groups[0], groups[0], groups[0])
        os.setresuid(uid, uid, uid)
    if 0 in os.getresuid():
        raise PermissionError("it would run as root")
    _libc("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)  # sudo needs no password on a Raspberry Pi
    if not IS_ANDROID:  # whose apps have no capabilities, and are killed for a system call that is not on its list
        if (version := _landlock_version()) and (limits.user is None or os.access(limits.join_file, os.R_OK)):
            _apply_landlock(limits, version)
        elif limits.user is None:
            _cover(limits.join_file)
        _libc("capset", struct.pack("=Ii", _CAPABILITY_VERSION_3, 0), bytes(24))
    # Not the address space: torch maps gigabytes that it never uses.
    ceiling = resource.getrlimit(resource.RLIMIT_DATA)[1]
    memory = min(limits.memory_bytes, sys.maxsize if ceiling == resource.RLIM_INFINITY else ceiling)
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _make_reachable(paths: Iterable[str], uid: int, groups: list[int]) -> None:
    """Where a folder that the user may not enter holds some of these, this process gets a view of it with those alone.

    The mounts are in a namespace of its own, so nothing changes on the disk or for any other process.
    """

    def closed_above(path: Path) -> Path | None:
        for folder in filter(Path.exists, reversed(path.parents)):
            status = folder.stat()
            bit = stat.S_IXUSR if status.st_uid == uid else stat.S_IXGRP if status.st_gid in groups else stat.S_IXOTH
            if not status.st_mode & bit:
                return folder
        return None

    named = sorted({Path(path) for path in paths if Path(path).exists()})
    places = [*sorted({path.resolve() for path in named}), *named]
    if not (closed := next(filter(None, map(closed_above, places)), None)):
        return
    try:
        _libc("unshare", _CLONE_NEWNS)
        _libc("mount", b"none", b"/", None, _MS_REC | _MS_PRIVATE, None)
    except OSError as error:
        raise PermissionError(
            f"it needs files under {closed}, which only root may enter, and may not mount them ({error.strerror}). "
            "Keep Python, Lowtide and the data where every user can read them"
        ) from None
    for path, descriptor in [(path, os.open(path, os.O_PATH)) for path in places]:
        if folder := closed_above(path):
            _libc("mount", b"tmpfs", bytes(folder), b"tmpfs", 0, b"mode=755")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.mkdir() if stat.S_ISDIR(os.fstat(descriptor).st_mode) else path.touch()
            _libc("mount", b"/proc/self/fd/%d" % descriptor, bytes(path), None, _MS_BIND | _MS_REC, None)
        os.close(descriptor)


def _cover(path: str) -> None:
    """If the kernel lets users make namespaces, the file is empty for this process. It must then drop capabilities."""
    uid, gid = os.getuid(), os.getgid()
    with contextlib.suppress(OSError):
        _libc("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        for name, text in (("uid_map", f"{uid} {uid} 1"), ("setgroups", "deny"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
        _libc("mount", os.fsencode(os.devnull), os.fsencode(path), None, _MS_BIND, None)


def _landlock_version() -> int:
    with contextlib.suppress(OSError):
        return _libc("syscall", _LANDLOCK_CREATE_RULESET, None, 0, 1)
    return 0


def _apply_landlock(limits: Confinement, version: int) -> None:
    """The process can then read nothing private, and write only in its own folder and to devices."""
    everything = _READ_FILE | _WRITE_FILE | _MAKE_AND_REMOVE | _REFER * (version >= 2) | _TRUNCATE * (version >= 3)
    ruleset = _libc("syscall", _LANDLOCK_CREATE_RULESET, struct.pack("=Q", everything), 8, 0)
    join_file, private = Path(limits.join_file).resolve(), [Path(folder).resolve() for folder in limits.private]
    readable = [*_all_but([join_file, *(folder for folder in private if folder.parents)], Path("/"))]
    readable += [path for needed in limits.needed for path in _all_but([join_file], Path(needed).resolve())]
    rules = [(path, _READ_FILE) for path in readable]
    rules += [(Path(limits.folder), everything), (Path("/dev/shm"), everything)]
    for path, rights in [*rules, (Path("/dev"), _WRITE_FILE), (Path("/sys"), _WRITE_FILE)]:
        with contextlib.suppress(OSError):  # it has gone, or is closed to this user anyway
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            try:
                _libc("syscall", _LANDLOCK_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, descriptor), 0)
            finally:
                os.close(descriptor)
    _libc("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _all_but(hidden: list[Path], place: Path) -> Iterator[Path]:
    """Landlock can only allow. So it is given all that lies beside the way from `place` to each hidden path."""
    if not any(path.is_relative_to(place) for path in hidden):
        yield place
    elif place not in hidden:
        with contextlib.suppress(OSError):
            for entry in place.iterdir():
                yield from _all_but(hidden, entry)


def _end_with_agent(folder: str) -> None:
    """Leaves a small process that waits for the agent's pipe to close, however the agent ends. It then kills this
    process with all that it has started, and deletes their files."""
    group = os.getpid()
    if os.fork() == 0:
        try:
            os.setpgid(0, 0)
            os.closerange(1, 1 << 12)
            sys.stdin.buffer.read()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
            shutil.rmtree(folder, ignore_errors=True)
        finally:
            os._exit(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _libc(name: str, *arguments: int | bytes | None) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result: int = function(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def main() -> None:
    if not (line := sys.stdin.buffer.readline()):  # the agent ended as it started this process
        return
    limits = Confinement(**json.loads(line))
    try:
        confine(limits)
    except OSError as error:
        os.write(limits.traceback, str(error).encode(errors="replace"))
        sys.exit(UNCONFINED)
    _end_with_agent(limits.folder)
    from device_agent.bundles.worker import serve

    serve(limits.channel, limits.traceback, Path(limits.folder))


if __name__ == "__main__":
    main()
