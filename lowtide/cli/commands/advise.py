"""`lowtide advise`."""

import dataclasses
from typing import Annotated

import typer

from device_agent.commands.options import JsonOption, option, print_json
from lowtide.cli.commands import LINKS, SetOption

_SUBJECT = "An experiment, or a run to re-price. Without one, give --model-size, --data-size and --device-joules."


def advise(
    subject: Annotated[str | None, typer.Argument(metavar="[EXPERIMENT | RUN]", help=_SUBJECT)] = None,
    settings: SetOption = None,
    link: Annotated[str | None, option("LINK", LINKS)] = None,
    grid: Annotated[list[str] | None, typer.Option(metavar="SOURCE", help="The devices' grid, or several.")] = None,
    server_grid: Annotated[str | None, typer.Option(metavar="SOURCE", help="The server's grid.")] = None,
    pue: Annotated[float | None, typer.Option(help="The data centre's overhead.")] = None,
    needs: Annotated[list[str] | None, option("MODE=ROUNDS", "The rounds that one mode needs, as in cfa=70.")] = None,
    devices: Annotated[int | None, typer.Option(help="All devices.")] = None,
    active: Annotated[int | None, typer.Option(help="Devices that take part in a round.")] = None,
    rounds: Annotated[int | None, typer.Option(help="Rounds to reach the target.")] = None,
    model_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Such as 180kbit or 1.08MB.")] = None,
    data_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Of one device's data.")] = None,
    device_joules: Annotated[float | None, typer.Option(help="A round of training on a device.")] = None,
    server_joules: Annotated[float | None, typer.Option(help="The same on the server. Default: by server.phi.")] = None,
    sleep_joules: Annotated[float | None, typer.Option(help="A round asleep.")] = None,
    beta: Annotated[float | None, typer.Option(help="Averaging, over a round of training on the server.")] = None,
    neighbours: Annotated[int | None, typer.Option(help="Models that a device receives under cfa.")] = None,
    uploads: Annotated[int | None, typer.Option(help="How often a central server needs the data.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Say which way of training emits least, and where that changes."""
    from lowtide.advise.one_shot import one_shot_lines
    from lowtide.advise.question import Question, answer, parse_rounds, parse_size
    from lowtide.advise.text import advice_lines, run_lines
    from lowtide.config.experiment_file import parse_settings

    prices = {"fleet.link": link, "fleet.grids": grid or None, "server.grid": server_grid, "server.pue": pue}
    sizes = {"model_bytes": model_size, "data_bytes": data_size}
    figures = {"devices": devices, "active": active, "rounds": rounds, "neighbours": neighbours, "uploads": uploads}
    energies = {"device_joules": device_joules, "server_joules": server_joules, "sleep_joules": sleep_joules}
    given = {name: value for name, value in (figures | energies | {"beta": beta}).items() if value is not None}
    given |= {name: parse_size(text) for name, text in sizes.items() if text is not None}
    changes = parse_settings(settings or ()) | {key: value for key, value in prices.items() if value is not None}
    found = answer(Question(subject, changes, given, parse_rounds(needs or [])))
    if as_json:
        parts = dataclasses.asdict(found)
        print_json((parts.pop("advice") or {}) | parts)
        return
    if found.run is not None:
        print("\n".join(run_lines(found.run)))
    print(found.problem if found.advice is None else "\n".join(advice_lines(found.advice)))
    if found.left_out:
        print(f"\nThe advice leaves out {'; '.join(found.left_out)}. `lowtide replay --no-train` counts all.")
    if found.one_shot is not None:
        print("\n".join(one_shot_lines(found.one_shot)))
    if found.cuts is not None:
        from rich.console import Console

        from lowtide.advise.cuts import render

        Console().print("", render(found.cuts))
