"""The files that make up an agent, wherever this code runs from: a checkout, an installed Lowtide or an installer."""

import importlib.util
import os
import re
from collections.abc import Collection
from pathlib import Path

from lowtide_core import __version__

PACKAGES = ("device_agent", "lowtide_core", "lowtide_profiles")
_FOR_USERS_CODE = {  # all that `import lowtide` needs in a workload, an algorithm or a meter
    "lowtide": ("__init__.py", "__init__.pyi", "extending.py"),
    "lowtide_coordinator": (
        *("__init__.py", "config/__init__.py", "config/selection.py"),
        *("selection/__init__.py", "selection/base.py"),
    ),
}
REQUIREMENTS = "agent-requirements.txt"
ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "lowtide_deploy" if (ROOT / "lowtide_deploy" / "systemd").is_dir() else ROOT / "deploy"


def requirements(without: Collection[str] = ()) -> list[str]:
    _comment, *lines = (DEPLOY / REQUIREMENTS).read_text().splitlines()
    return [line for line in lines if re.split("[<>=]", line)[0] not in without]


def agent_files() -> dict[str, bytes]:
    """By their paths within a folder on `sys.path`."""
    folders = {name: package_folder(name) for name in PACKAGES}
    folders |= {f"lowtide_deploy/{name}": DEPLOY / name for name in ("systemd", "termux")}
    paths = {
        f"{name}/{path.relative_to(folder).as_posix()}": path
        for name, folder in folders.items()
        for path in folder.rglob("*")
        if path.is_file() and path.parent.name != "__pycache__"
    }
    for name, parts in _FOR_USERS_CODE.items():
        paths |= {f"{name}/{part}": package_folder(name) / part for part in parts}
    for name in (REQUIREMENTS, "LICENSE", "NOTICE"):
        paths[f"lowtide_deploy/{name}"] = DEPLOY / name if (DEPLOY / name).exists() else ROOT / name
    # With this, pip never looks for a package named lowtide on an index when a plug-in depends on it.
    metadata = f"Metadata-Version: 2.1\nName: lowtide\nVersion: {__version__}\n"
    files = {name: path.read_bytes() for name, path in sorted(paths.items())}
    return files | {f"lowtide-{__version__}.dist-info/METADATA": metadata.encode()}


def search_path() -> str:
    """The PYTHONPATH with which another Python finds all of those files."""
    return os.pathsep.join({str(package_folder(name).parent): None for name in (*PACKAGES, *_FOR_USERS_CODE)})


def package_folder(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent
