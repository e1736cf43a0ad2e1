"""The real installer on this machine, with real pip. Termux and Pydroid are stand-ins."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from benchmarks.emulated.board import PINNED, disk_mb, fetch
from device_agent.config.join_file import read_join_file
from device_agent.installer import source
from lowtide import extending
from lowtide.installer import build_installer
from lowtide.testbed.pairing.server import pairing_endpoint
from tests.support import ROOT, lowtide
from tests.support.testbeds.lan import eventually, make_testbed

PYTHON = Path(sys.base_prefix, "bin", "python3")
TORCH = """
import numpy
class Anything:
    __getattr__ = __call__ = lambda self, *_, **__: self
    __iter__ = lambda self: iter(())
    item = lambda self, losses=[1.0, 2.0]: losses.pop()
def __getattr__(name):
    return "2.9.1" if name == "__version__" else Anything()
"""
OWN_METER = """
import lowtide
class Own(lowtide.SampledMeter):
    covers = "the board"
    def watts(self):
        return 3.0
"""


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    fetch(sys.executable, "-m", "pip", "download", "-q", "--dest", folder, *PINNED, "pip", *source.requirements())
    return folder


@pytest.fixture
def device(tmp_path, wheels):
    """Runs a command with a home of its own, in which this checkout cannot be imported."""
    (tmp_path / "usr/bin").mkdir(parents=True)
    base = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "XDG_", "TORCH"))}
    base |= {"HOME": str(tmp_path), "PATH": f"{tmp_path}/usr/bin:{PYTHON.parent}:/usr/bin:/bin"}
    base |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}

    def run(*command, status=0, input=b"", **variables):
        done = subprocess.run(command, input=input, capture_output=True, cwd=tmp_path, env=base | variables)
        said = (done.stdout + done.stderr).decode()
        assert done.returncode == status and "Traceback" not in said, said
        return said

    return run


def with_version(installer, folder, version):
    """The command that runs an installer as if it came from another release."""
    (path := folder / "install.py").write_bytes(installer)
    change = f"open(folder + '/lowtide_core/__init__.py', 'a').write('__version__ = {version}')"
    path.write_text(path.read_text().replace("sys.path.insert(0, folder)", f"sys.path.insert(0, folder); {change}"))
    return PYTHON, path


def write_wheel(folder, name, version, code):
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}/__init__.py", code)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def test_one_file_installs_and_upgrades_and_a_failed_upgrade_changes_nothing(device, tmp_path):
    (tmp_path / "lab/photos").mkdir(parents=True)
    (tmp_path / "lab/photos/1.png").write_text("a cat")
    make_testbed(tmp_path / "lab", "pi", data="photos")
    folder, agent = tmp_path / "my agent", tmp_path / "my agent/bin/lowtide"
    (paper := folder / "releases/v1/paper.txt").parent.mkdir(parents=True)
    paper.write_text("the owner's")
    said = device(PYTHON, "-", "--folder", folder, input=build_installer(tmp_path / "lab/pi.join"))
    assert shlex.split(said.rpartition("with: ")[2]) == [str(agent), "agent", str(folder / "device.join")]
    assert "absent" in next(line for line in device(agent, "doctor").splitlines() if "torch" in line)
    assert "No such option" in device(agent, "profile", "list", "--wrong", status=2)  # typer does without rich
    device(folder / "bin/python", "-c", f"from lowtide import {', '.join(extending.__all__)}")
    (tmp_path / "own.py").write_text(OWN_METER)
    assert "3 W now" in device(agent, "doctor", "--meter", "own.py:Own")
    assert disk_mb(folder) < 80
    join_file, files = (folder / "device.join").read_bytes(), sorted(folder.rglob("*"))

    upgrade = (*with_version(build_installer(), tmp_path, '"9.9"'), "--folder", folder)
    device(*upgrade, "--with", "no-such-package", status=1)
    assert sorted(folder.rglob("*")) == files and "9.9" not in device(agent, "--version")

    device(*upgrade)
    assert "9.9" in device(agent, "--version") and disk_mb(folder) < 80
    assert (folder / "device.join").read_bytes() == join_file
    assert (folder / "files/data/photos/1.png").read_text() == "a cat"
    device("sh", folder / "reinstall.sh", PIP_FIND_LINKS="")  # the same release needs no download

    device(folder / "reinstall.sh", "--uninstall")
    left = {path for path in folder.rglob("*") if not path.is_dir()}
    assert left == {folder / "device.join", folder / "files/data/photos/1.png", paper}


def test_an_added_package_cannot_break_the_agent_and_reinstalling_repairs_one_that_is_broken(device, tmp_path):
    folder = tmp_path / "agent"
    device(PYTHON, "-", "--folder", folder, input=build_installer())
    old = write_wheel(tmp_path, "typer", "0.3", "")
    assert "conflict" in device(folder / "reinstall.sh", "--with", old, status=1)
    device(folder / "bin/lowtide", "--version")

    next(folder.glob("releases/*/numpy/__init__.py")).write_text("raise ImportError")
    device(folder / "reinstall.sh")
    device(folder / "bin/lowtide", "profile", "list")


def test_the_released_script_replaces_a_torch_that_kills_the_process(device, tmp_path, wheels):
    device(PYTHON, "-m", "venv", "--without-pip", "agent")
    (site,) = tmp_path.glob("agent/lib/*/site-packages")
    released = dict.fromkeys(("device_agent", "profiles"), "0/0")
    for name, code in {"torch": f"import os; os.kill(os.getpid(), {signal.SIGILL:d})", **released}.items():
        (site / name).mkdir()
        (site / name / "__init__.py").write_text(code)
    write_wheel(wheels, "torch", "2.9.1", TORCH)
    said = device(ROOT / "deploy/install-agent.sh", "agent")
    assert "illegal instruction" in said and "step on torch 2.9.1 works" in said
    assert (site / "pip").is_dir()  # the upgraded one
    assert not any((site / name).exists() for name in released)
    device("agent/bin/python", "-m", "device_agent", "--version")


def test_termux_is_upgraded_first_and_its_agent_is_started_again_and_outlasts_a_new_python(device, tmp_path):
    for name in ("pkg", "termux-wake-lock", "termux-wake-unlock"):
        (tmp_path / "usr/bin" / name).write_text(f'#!/bin/sh\necho "$*" >>"$HOME/{name}.log"\n')
        (tmp_path / "usr/bin" / name).chmod(0o755)
    termux = {"PREFIX": str(tmp_path / "usr"), "TERMUX_VERSION": "0.118"}
    make_testbed(tmp_path, "phone")
    device("sh", ROOT / "deploy/termux/install.sh", "phone.join", **termux)
    upgrade, install = (line.split() for line in (tmp_path / "pkg.log").read_text().splitlines())
    assert (upgrade[0], install[0]) == ("upgrade", "install")
    assert "python-numpy" in install and not {"python-torch", "python-pip"} & set(install)

    def agents():
        wanted = ["agent", str(tmp_path / ".lowtide/device.join")]
        return [each for each in psutil.process_iter(["cmdline"]) if (each.info["cmdline"] or [])[-2:] == wanted]

    log, waiting, sleeps = tmp_path / ".lowtide/agent.log", tmp_path / "waiting", []
    (sleep := tmp_path / "usr/bin/sleep").write_text(f"#!/bin/sh\necho $$ >{waiting}\nexec /bin/sleep 60\n")
    sleep.chmod(0o755)
    try:
        for starts in (1, 2, 3):
            if starts == 3:  # as after a failure, the script waits before it starts the agent again
                agents()[0].kill()
                eventually(lambda: waiting.exists() and waiting.read_text())
                sleeps.append(psutil.Process(int(waiting.read_text())))
            device(PYTHON, "-", input=build_installer(), **termux)
            eventually(lambda n=starts: log.exists() and log.read_text().count("Waiting for an experiment") == n)
        assert len(agents()) == 1
        shutil.rmtree(tmp_path / ".lowtide/lib")  # a new Python looks in another site-packages
        device("lowtide", "--version")
        device(tmp_path / ".lowtide/reinstall.sh", "--uninstall", **termux)
        assert not agents() and not [*tmp_path.glob(".termux/boot/*"), *tmp_path.glob("usr/bin/lowtide")]
    finally:
        for process in (*agents(), *sleeps):
            process.terminate()


def test_a_pairing_code_stands_for_the_join_file_and_survives_a_failed_installation(device, tmp_path):
    testbed = make_testbed(tmp_path / "lab", "pi")
    (offer,) = json.loads(lowtide("pair", testbed.path, "--json").stdout)["devices"]
    command = (PYTHON, "-", str(testbed.settings.pairing_address), offer["code"], "--folder", "agent")
    with pairing_endpoint(testbed, print):
        device(*command, "--with", "no-such-package", input=build_installer(), status=1)
    for _ in range(2):  # the server has gone
        device(*command, input=build_installer())
    assert testbed.accounts.admits("pi", read_join_file(tmp_path / "agent/device.join").token)
    assert not list(tmp_path.glob(".*.join"))


def test_pydroids_run_button_installs_and_runs_the_agent(device, tmp_path):
    """It executes the file's text, with no __file__. The agent refuses the folder here, and so ends."""
    make_testbed(tmp_path, "phone")
    (tmp_path / "install.py").write_bytes(build_installer(tmp_path / "phone.join"))
    press_run = (sys.executable, "-P", "-c", "exec(open('install.py').read())", "--target=pydroid")
    said = device(*press_run, "--pass", "--home", "/dev/null/home", status=2)
    assert "step on NumPy" in said and "cannot hold the agent's state" in said
