"""`lowtide grid`."""

from typing import Annotated

import typer

from device_agent.commands.options import JsonOption, option, print_json

app = typer.Typer(help="Look at carbon signals.", no_args_is_help=True)


_SOURCES = "A zone such as FR, a trace such as zones.csv#DE, g/kWh, neso, electricitymaps:ZONE or watttime:REGION."


@app.command()
def show(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCES)],
    at: Annotated[str | None, option("TIME", "The value at one time, such as 2024-01-01T03:00Z, or now.")] = None,
    day: Annotated[str | None, option("DATE", "A day, hour by hour. Default: today, or a trace's first.")] = None,
    timezone: Annotated[str | None, option("ZONE", "For times without an offset. Default: the grid's, or UTC.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print a grid's carbon intensity at one time, or over a day."""

    from lowtide.cli.grid_view import view_grid, view_lines

    view = view_grid(source, at, day, timezone)
    print_json(view) if as_json else print(*view_lines(view), sep="\n")


@app.command("list")
def list_sources(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="A country or region, by id or name.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Every zone, also those with only a yearly mean.")] = False,
) -> None:
    """List the zones that have typical hours and the live services, or find a zone."""
    from lowtide.cli.grid_view import list_lines

    print(*list_lines(name, every=every), sep="\n")
