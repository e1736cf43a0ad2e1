"""Options that several commands take."""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer


def option(metavar: str, help: str, **checks: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **checks)


def print_json(record: Any) -> None:
    """A dataclass, or a table that may hold some."""
    print(json.dumps(record, default=asdict))


JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
HostOption = Annotated[str | None, option("NAME", "Where the broker is now, if it has moved.")]
MeterOption = Annotated[str | None, typer.Option("--meter", metavar="METER", help="`doctor` lists those that work.")]
