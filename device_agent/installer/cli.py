"""The installer's options and steps. Until the last step, an agent that is installed already runs as before."""

import argparse
import contextlib
import filecmp
import hashlib
import os
import shutil
import signal
import ssl
import subprocess
import tempfile
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from device_agent.installer.environment import Environment
from device_agent.installer.folder import Folder
from device_agent.installer.source import search_path
from device_agent.installer.system import BASE_PYTHON, System, child_environment, hand_over, install_termux_packages
from device_agent.installer.targets import Pydroid, Service, Target, Termux
from device_agent.installer.transaction import Transaction
from lowtide_core import __version__
from lowtide_core.errors import Failed, Refused, require
from lowtide_core.exits import exit_statuses, say

_MAX_JOIN_FILE_BYTES = 64 << 20


def main(arguments: list[str]) -> None:
    with exit_statuses():
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # a lost SSH connection undoes it, as Ctrl-C does
            signal.signal(signal.SIGHUP, signal.default_int_handler)
        try:
            _main(arguments)
        except OSError as error:
            raise Failed(f"The installation stopped: {error}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lowtide-installer", description="Installs, upgrades or removes the agent.")
    add = parser.add_argument
    add("source", nargs="?", metavar="JOIN_FILE | ADDRESS", help="Default: the join file inside, or the installed one.")
    add("code", nargs="*", metavar="CODE", help="A pairing code, to fetch the join file from ADDRESS.")
    add("--folder", type=Path, help="Install there and set up no service. It needs no root.")
    add("--torch", action="store_true", help="Install torch too, for runs whose own code imports it.")
    add("--torch-from", default=os.environ.get("TORCH") or None, metavar="SPEC", help="A requirement or a wheel.")
    add("--with", dest="extras", action="append", default=[], metavar="PACKAGE", help="Also install it: pillow.")
    add("--no-start", action="store_true", help="Do not start the agent.")
    add("--uninstall", action="store_true", help="Remove the agent. Its join file, data and state stay.")
    add("--target", choices=("service", "termux", "pydroid"), help="Default: the one that suits this system.")
    add("--inside", type=Path, help=argparse.SUPPRESS)  # the join file that came inside the installer
    add("--has-packages", action="store_true", help=argparse.SUPPRESS)
    add("--pass", dest="passed", nargs=argparse.REMAINDER, default=[], help="Options for venv, or Pydroid's agent.")
    return parser


def _main(arguments: list[str]) -> None:
    options, system = _parser().parse_args(arguments), System.detect()
    if options.target in ("termux", "pydroid"):
        system = replace(system, name=options.target.title())
    target = _choose_target(options, system)
    join_file = Path(options.source) if options.source else options.inside
    require(not options.code or not Path(options.source).is_file(), "Name one join file. A device runs one agent.")
    if join_file and not options.code and not options.uninstall:
        _check_is_join_file(join_file)
    options.torch = options.torch or options.torch_from is not None
    require(not options.torch or options.torch_from or not system.lacks_torch, f"{system.lacks_torch} Leave it out.")
    if isinstance(target, Service) and os.geteuid() != 0:
        require(shutil.which("sudo"), "The service needs root. Run this as root, or pass --folder DIR.")
        say("The service needs root, so this runs sudo. For an agent in a folder of your own, pass --folder DIR.")
        _start_again(arguments, "sudo")
    (folder := Folder(target.folder)).refuse_others_files()
    if options.uninstall:
        _uninstall(target, folder)
        return
    require(
        join_file or target.join_file.exists() or not target.needs_join_file,
        "Name this device's join file, which `lowtide enroll` writes, or the ADDRESS and CODE for pairing. "
        "To upgrade an agent in a folder of your own, pass --folder DIR.",
    )
    if isinstance(target, Termux) and not options.has_packages:
        install_termux_packages(*target.PACKAGES, *(["python-torch"] if options.torch else []))
        _start_again(["--has-packages", *arguments])  # that may have replaced this Python and its library
    os.umask(0o022)
    target.prepare(system)
    with Transaction() as changes:
        changes.make_folder(folder.path)
        changes.enter_context(folder.locked())
        environment = Environment(folder, system, changes)
        _install(environment, target, changes, join_file, options)
    say(f"Lowtide {__version__} is installed in {target.folder}.")
    if options.no_start:
        target.say_how_to_start()
    else:
        target.start(options.passed)


def _uninstall(target: Target, folder: Folder) -> None:
    require(folder.has_agent(), f"No agent is installed in {folder.path}. If it is elsewhere, pass --folder DIR.")
    with folder.locked():
        target.tear_down()
        folder.remove_agent()
    say(f"The agent is removed from {folder.path}. Its state and its ledger stay, under {target.state_folder}.")
    if target.join_file.exists():
        say(f"{target.join_file} stays too, and works until you run `lowtide revoke` on the server.")


def _choose_target(options: argparse.Namespace, system: System) -> Target:
    if system.name == "Pydroid":
        return Pydroid((options.folder or Path.home() / ".lowtide").absolute())
    if options.folder is not None:
        return Target(options.folder.absolute())
    if system.name == "Termux":
        return Termux()
    runs_systemd = Path("/run/systemd/system").is_dir()  # a container or WSL may have it installed, and not run it
    return Service() if options.target or runs_systemd else Target(Path.home() / "lowtide-agent")


def _check_is_join_file(path: Path) -> None:
    """What can be told without the agent's packages, before any is fetched. `checks.join` tells the rest."""
    require(path.is_file(), f"There is no join file '{path}'. `lowtide enroll` writes one.")
    require(path.stat().st_size <= _MAX_JOIN_FILE_BYTES, f"{path} is too large to be a join file.")
    content = path.read_bytes()
    text = content.decode("utf-16" if b"\0" in content[:4] else "utf-8-sig", "replace")
    try:
        table = tomllib.loads("\n".join(text.splitlines()))
        require(table["token"], "no token")
        ssl.create_default_context(cadata=table["authority"].strip() or "none")
    except (ValueError, LookupError, AttributeError, TypeError, ssl.SSLError) as error:
        cause = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
        raise Refused(f"{path} is not a whole join file ({cause}). Copy it again.") from None


def _start_again(arguments: list[str], *prefix: str) -> NoReturn:
    variables = (f"PYTHONPATH={search_path()}", f"TORCH={os.environ.get('TORCH', '')}")
    command = [*prefix, "env", *variables, str(BASE_PYTHON), "-B", "-P", "-m", "device_agent.installer", *arguments]
    hand_over(command)


def _install(
    environment: Environment, target: Target, changes: Transaction, join_file: Path | None, options: argparse.Namespace
) -> None:
    environment.build([] if isinstance(target, Pydroid) else options.passed)
    if options.code:
        join_file = _pair(environment, changes, target.join_file, options.source, "".join(options.code))
    elif isinstance(target, Pydroid) and options.source:  # it is read where it lies, at each press of Run
        target.join_file = Path(options.source).absolute()
    changes.make_folder(place := target.join_file.parent)
    staged = Path(changes.enter_context(tempfile.TemporaryDirectory(prefix=".new-", dir=place)))
    settings: dict[str, Any] = {"suspend": "never", "backend": "auto", "packages": []}
    if (path := (join_file or target.join_file).absolute()).exists():
        folders = [path.parent, *([Path.cwd()] if path == options.inside or options.code else [])]
        settings = environment.check("join", path, staged, place, target.user, *folders)
    _check_torch(environment, options.torch or settings["backend"] == "torch", options.torch_from)
    if packages := [*settings["packages"], *options.extras]:
        environment.add_packages(packages)

    os.sync()  # so that a power cut cannot leave the launcher pointing at files that were never written
    for new in [*staged.glob("files/*/*"), *staged.glob("device.join")]:
        old = target.join_file if new.parent == staged else place / new.relative_to(staged)
        if not (old.is_file() and new.is_file() and filecmp.cmp(new, old, shallow=False)):
            changes.move(new, old)
    environment.activate(target.options)
    target.set_up(environment, changes, settings["suspend"])


def _pair(environment: Environment, changes: Transaction, installed: Path, address: str, code: str) -> Path | None:
    """The join file, or None if this code's is installed. A code works once, and the same command may be repeated."""
    used, digest = environment.folder.path / "paired", hashlib.sha256(f"{address} {code}".encode()).hexdigest()
    if used.exists() and used.read_text() == digest:
        return None
    if not (path := Path.home() / f".lowtide-{digest[:12]}.join").exists():  # it outlasts a failed installation
        command = (environment.python, "-P", "-m", "device_agent", "join", address, code, "--out", path)
        variables = child_environment({"PYTHONPATH": str(environment.release)})
        done = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise (Refused if done.returncode == 2 else Failed)(done.stderr.strip().removeprefix("lowtide: "))
        *what_it_shares, _how_to_start = done.stdout.replace(str(path), str(installed)).splitlines()
        say("\n".join(what_it_shares))
    changes.write(used, digest.encode(), 0o600)
    changes.push(lambda failure, *_: None if failure else path.unlink())
    return path


def _check_torch(environment: Environment, is_wanted: bool, requirement: str | None) -> None:
    """Takes a training step on torch. It is installed if it is wanted, and replaced if it is there and fails."""
    system = environment.system
    version, problem = environment.check("backend", "torch")
    by_pip = system.name not in ("Termux", "Pydroid") and not system.lacks_torch
    if requirement or (by_pip and problem and (is_wanted or environment.has_own("torch"))):
        say(f"Installing torch, since {problem or 'one was named'}.")
        with contextlib.suppress(*([] if is_wanted else [Failed])):  # then NumPy will do
            environment.install_torch(requirement)
        version, problem = environment.check("backend", "torch")
    if problem and is_wanted:
        cure = "Run `pkg install python-torch`." if system.name == "Termux" else "Name another with --torch-from."
        raise Failed(f"torch is wanted, but {problem}. {system.lacks_torch or cure}")
    say(f"The agent trains on NumPy, since {problem}." if problem else f"A training step on torch {version} works.")
