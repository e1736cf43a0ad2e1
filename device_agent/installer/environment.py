"""Builds and checks a new release beside the one in use, and then switches over to it."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from device_agent.installer import source
from device_agent.installer.folder import RELEASE_MARK, VENV, VENV_PROMPT, Folder
from device_agent.installer.system import BASE_PYTHON, System, child_environment, run
from device_agent.installer.transaction import Transaction, delete
from lowtide_core.errors import Failed
from lowtide_core.exits import say

_UNUSED = (
    *("bin", "*.dist-info/sboms"),  # programs, and the lists of what built a wheel
    *("numpy/**/tests", "numpy/_core/_simd.*", "numpy/random/_examples"),  # for NumPy's own tests
    *("numpy/_core/include", "numpy/distutils", "numpy/**/*.a", "numpy/**/*.pxd", "numpy/**/*.pyi"),  # for compilers
    *("rich*", "[Pp]ygments*", "markdown_it*", "mdurl*"),  # typer's, for coloured help, which the agent has off
)
_RELEASE_0_1 = ("device_agent", "lowtide", "lowtide_core", "broker", "coordinator", "profiles", "lowtide-*.dist-info")
_TORCH = ("torch", "torchgen", "functorch", "torch-*.dist-info")


class Environment:
    """An installation in `folder`. Pydroid has one Python that takes all packages, so there it is no venv."""

    def __init__(self, folder: Folder, system: System, changes: Transaction) -> None:
        self.folder, self.system, self._changes = folder, system, changes
        self._is_venv = system.name != "Pydroid"
        self.python = folder.path / "bin" / "python" if self._is_venv else Path(sys.executable)
        self._site = folder.site
        self._files = source.agent_files()
        digest = hashlib.sha256(repr((system, sys.version_info[:2], self._files)).encode())
        self.release = folder.path / "releases" / digest.hexdigest()[:12]

    def build(self, venv_options: Sequence[str]) -> None:
        """Does not touch the release in use. If that is this one, and it trains, nothing is downloaded."""
        if self._is_venv:
            self._make_venv(venv_options)
        is_whole = all((self.release / name).exists() for name in self._files)
        if is_whole and self._run_checks("numpy", stderr=subprocess.DEVNULL).returncode == 0:
            return
        say("Installing the agent's packages.")
        wanted = source.requirements(without=list(filter(_is_in_base_python, self.system.provides)))
        self._changes.remove(self.release)  # `reinstall.sh` runs from it, so none of its files can be read from here on
        (self.release / RELEASE_MARK).mkdir(parents=True)
        self._install_requirements(wanted)
        for name, content in self._files.items():
            (self.release / name).parent.mkdir(parents=True, exist_ok=True)
            (self.release / name).write_bytes(content)
        # The service cannot write bytecode. Other packages get theirs as the checks import them.
        run(self.python, "-m", "compileall", "-q", *(self.release / name for name in source.PACKAGES))
        self.check("numpy")

    def add_packages(self, packages: Sequence[str]) -> None:
        """pip may replace the agent's requirements to suit them, but only by versions that the agent works with."""
        say(f"Installing {', '.join(packages)}.")
        limits = self.release / RELEASE_MARK / source.REQUIREMENTS
        self.pip("install", "--prefer-binary", "--constraint", limits, *packages)
        self.check("numpy")

    def install_torch(self, requirement: str | None) -> None:
        """If pip fails, the torch that was there is put back at once, since the installation may go on."""
        self.pip("install", "--upgrade", "pip")  # Debian 12's cannot resolve torch's requirements from PyTorch's index
        with Transaction() as attempt:
            for path in [path for name in _TORCH for path in self._site.glob(name)]:
                attempt.remove(path)  # or pip would keep a broken one whose version is in the range
            self.pip("install", *([requirement] if requirement else self.system.torch_for_pip))
            for path in [path for name in _TORCH for path in self._site.glob(name)]:
                attempt.delete_on_failure(path)
            self._changes.push(attempt.pop_all())

    def deploy_file(self, name: str) -> bytes:
        return self._files[f"lowtide_deploy/{name}"]

    def has_own(self, package: str) -> bool:
        return (self._site / package).is_dir()

    def pip(self, *arguments: object, **variables: str) -> None:
        pip = ("-m", "pip") if self.has_own("pip") or not self._is_venv else (_borrowed_pip(),)
        variables |= {"PYTHONPATH": str(self.release), "PIP_ROOT_USER_ACTION": "ignore"}
        try:
            run(self.python, "-P", *pip, "--quiet", "--disable-pip-version-check", *arguments, env=variables)
        except Failed:
            raise Failed("pip has failed, and says why above. To download, it needs PyPI or a mirror.") from None

    def check(self, *arguments: object) -> Any:
        """The answer of one of `checks`, run by the new release. If that refuses, it has said why, and this exits."""
        done = self._run_checks(*arguments)
        if done.returncode == 2:
            sys.exit(2)
        if done.returncode:
            raise Failed(f"The new agent does not work here (status {done.returncode}), and was not installed.")
        return json.loads(done.stdout.splitlines()[-1])

    def _script(self, python: Path, *module_and_options: str) -> bytes:
        """It sets PYTHONPATH, which holds when Termux moves to a new Python that looks in another site-packages."""
        command = shlex.join([str(python), "-P", "-m", *module_and_options])
        return f'#!{shutil.which("sh")}\nPYTHONPATH={shlex.quote(str(self.release))} exec {command} "$@"\n'.encode()

    def activate(self, options: Sequence[str]) -> None:
        """`options` are those with which the installer comes to this installation again."""
        self._changes.write(self.folder.launcher, self._script(self.python, "device_agent"), 0o755)
        reinstall = self._script(BASE_PYTHON, "device_agent.installer", *options)
        self._changes.write(self.folder.reinstaller, reinstall, 0o755)
        if self._is_venv:
            self._changes.write(self.folder.path_file, f"{self.release}\n".encode())
        for path in self.folder.releases():
            if path != self.release:
                self._changes.remove(path)
        if self.has_own("device_agent"):
            for path in [path for name in _RELEASE_0_1 for path in self._site.glob(name)]:
                self._changes.remove(path)

    def _make_venv(self, options: Sequence[str]) -> None:
        """An existing one keeps its packages and settings, and is moved to this Python."""
        folder, options = self.folder, [*options]
        if self.system.provides or folder.venv_setting("include-system-site-packages") == "true":
            options.append("--system-site-packages")
        is_own = folder.has_own_venv() or not folder.venv_config.exists()
        if prompt := VENV_PROMPT if is_own else folder.venv_setting("prompt"):
            options.append(f"--prompt={prompt}")
        for path in (folder.path / name for name in VENV):
            if not path.exists():
                self._changes.delete_on_failure(path)
        if self.python.resolve() != BASE_PYTHON.resolve():  # venv would keep the links to the other one
            for path in (folder.venv_config, *folder.path.glob("bin/python"), *folder.path.glob("bin/python3*")):
                self._changes.remove(path)
        run(BASE_PYTHON, "-m", "venv", "--without-pip", *options, folder.path)

    def _install_requirements(self, wanted: Sequence[str]) -> None:
        if not self._is_venv:
            self.pip("install", "--prefer-binary", *wanted, MSGPACK_PUREPYTHON="1")
            return
        options = ("--only-binary=:all:", "--no-compile", "--no-warn-conflicts")
        self.pip("install", *options, "--target", self.release, *wanted)
        for path in [path for pattern in _UNUSED for path in self.release.glob(pattern)]:
            delete(path)

    def _run_checks(self, *arguments: object, stderr: int | None = None) -> "subprocess.CompletedProcess[bytes]":
        command = [self.python, "-P", "-m", "device_agent.installer.checks", *arguments]
        env = child_environment({"PYTHONPATH": str(self.release), "PYTHONDONTWRITEBYTECODE": ""})
        words = list(map(str, command))
        return subprocess.run(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, env=env)


def _is_in_base_python(package: str) -> bool:
    command = [str(BASE_PYTHON), "-P", "-c", f"import {package}"]
    return subprocess.run(command, capture_output=True, env=child_environment()).returncode == 0


def _borrowed_pip() -> Path:
    """This Python's pip, or else the wheel from which it would give a new venv one."""
    if find_spec("pip"):
        return source.package_folder("pip") / "__pip-runner__.py"
    folders = (sysconfig.get_config_var("WHEEL_PKG_DIR"), source.package_folder("ensurepip") / "_bundled")
    return next(wheel for folder in folders if folder for wheel in Path(folder).glob("pip-*.whl")) / "pip"
