"""`lowtide profile-run`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from device_agent.commands.options import JsonOption


def profile_run(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A live run's folder.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the profiles go.")] = Path("device-profiles"),
    as_json: JsonOption = False,
) -> None:
    """Make a profile of each device that measured itself in a live run, to replay them as a larger fleet."""
    from lowtide.cli.run_profiles import profiles_of_run
    from lowtide_profiles.library import save_profile
    from lowtide_profiles.making import added_to_file

    made = profiles_of_run(folder)
    paths = {name: out / f"{name}.toml" for name, profile in made.items() if profile}
    whole = {paths[name]: added_to_file(profile, paths[name]) for name, profile in made.items() if profile}
    for path, profile in whole.items():
        save_profile(profile, path)
    if skipped := [name for name in made if name not in paths]:
        print(f"Left out, as they shared no measured training: {', '.join(skipped)}", file=sys.stderr)
    if as_json:
        print(json.dumps({"profiles": {name: str(path) for name, path in paths.items()}, "skipped": skipped}))
    else:
        print(f"Wrote {len(paths)} profile(s). For [fleet]:\nprofiles = {json.dumps(list(map(str, whole)))}")
