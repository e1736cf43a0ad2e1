"""`lowtide grid`."""

from typing import Annotated

import typer

from device_agent.commands.options import JsonOption, option, print_json

app = typer.Typer(help="Look at carbon signals.", no_args_is_help=True)


_SOURCES = "A zone such as AU-NSW, a trace such as zones.csv#DE, g/kWh, neso, electricitymaps:ZONE or watttime:REGION."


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
def list_sources() -> None:
    """List the built-in zones and the live services."""
    from lowtide_core.grid.services import SERVICES
    from lowtide_profiles.grids import home_time_zone, open_signal
    from lowtide_profiles.typical import typical_zones

    for zone in typical_zones():
        signal = open_signal(zone)
        print(f"{zone:18}typical, {signal.info.basis}, {home_time_zone(signal)}")
    for name in SERVICES.built_in():
        print(f"{name:18}live, from {SERVICES.load(name).title}")
