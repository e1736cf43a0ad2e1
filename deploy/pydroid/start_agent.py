"""Starts the agent in Pydroid 3: put the join file beside this script, open the script, and press Run.

First install torch and numpy from Pydroid's Pip menu. The script installs the rest, and runs the agent from the
copy of the project that it lies in.
"""

import os
import runpy
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).resolve().parent
NATIVE = ("numpy", "torch")
PURE = "cattrs charset_normalizer dateutil filelock lazy_loader msgpack paho platformdirs pooch tomli_w typer tzdata"
PURE += " threadpoolctl"


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - nothing has checked it yet
        sys.exit("The agent needs Python 3.11 or later. Update Pydroid.")
    if missing := [name for name in NATIVE if find_spec(name) is None]:
        sys.exit(f"Install {' and '.join(missing)} from Pydroid's Pip menu first.")
    join_files = sorted(HERE.glob("*.join"))
    if len(join_files) != 1:
        sys.exit(f"Put exactly one file ending in .join into {HERE}; it has {len(join_files)}.")
    if not all(map(find_spec, PURE.split())):
        requirements = HERE.parent / "agent-requirements.txt"
        subprocess.run([sys.executable, "-m", "pip", "install", "-r", requirements], check=True)
        os.execv(sys.executable, [sys.executable, *sys.argv])  # so that it sees what was installed
    sys.path[:0] = [str(HERE.parents[1] / root) for root in (".", "coordinator", "profiles")]
    sys.argv[1:1] = ["agent", str(join_files[0])]
    runpy.run_module("device_agent", run_name="__main__")


if __name__ == "__main__":
    main()
