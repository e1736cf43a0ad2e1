"""Puts a table's rows in time order, for a forecast."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lowtide_core.accounting.units import DAY_S
from lowtide_core.data.tables.column import Column
from lowtide_core.data.tables.table import Table

_REGULAR = 0.9  # the share of a series' steps that must be equal for the others to count as gaps
_WITHIN_DAY = ("hour", "hr", "time", "period", "time of day", "minute")


def time_columns(table: Table) -> list[Column]:
    """Those that order the rows, the coarsest first: one of times, or else a year and its parts."""
    if first := next((column for column in table.columns.values() if column.kind == "time"), None):
        return [first]
    parts = _numbers_named(table, ("year", "quarter", "month", "week", "day", *_WITHIN_DAY))
    return parts if _numbers_named(table, ("year",)) and _order_by(table, parts) is not None else []


def in_time_order(table: Table) -> tuple[Table, NDArray[np.bool_]]:
    """By its times, if it has any; and after which rows some are missing."""
    if len(table.rows) < 2 or not (columns := time_columns(table)):
        return table, np.zeros(len(table.rows), bool)
    if (column := columns[0]).kind != "time":
        return replace(table, rows=table.rows[_order_by(table, columns)]), np.zeros(len(table.rows), bool)
    seconds = column.times[table.rows, 0]
    for row in table.rows[np.isnan(seconds)][:1]:
        raise column.refusal(row, "is no time, and a forecast needs one for each row. Fill it in, or delete the row.")
    order = np.argsort(seconds, kind="stable")
    steps = np.diff(seconds[order])
    if np.mean(steps == 0) > 1 - _REGULAR:
        # Beside a column of hours, a date is shared by many rows.
        by_hour = _order_by(table, [column, *_numbers_named(table, _WITHIN_DAY)])
        if by_hour is not None and (seconds % DAY_S == 0).all():
            return replace(table, rows=table.rows[by_hour]), steps > DAY_S
        raise column.refusal(
            table.rows[order[np.argmax(steps == 0) + 1]],
            "is there twice, so the rows are not one series. Name the column that tells them apart as "
            "data.device_column; or, if it is a date alone, add the time of day, like 15:00.",
        )
    uneven = np.abs(steps - np.median(steps)) > np.median(steps) / 2
    return replace(table, rows=table.rows[order]), uneven & (np.mean(~uneven) >= _REGULAR)


def _numbers_named(table: Table, names: tuple[str, ...]) -> list[Column]:
    return [column for column in map(table.find, names) if column and column.kind == "number"]


def _order_by(table: Table, columns: list[Column]) -> NDArray[np.intp] | None:
    """None unless those columns tell the rows apart."""
    keys = np.array([(each.times[:, 0] if each.kind == "time" else each.numbers)[table.rows] for each in columns])
    order = np.lexsort(keys[::-1])
    repeats = (np.diff(keys[:, order]) == 0).all(axis=0).sum()
    return None if np.isnan(keys).any() or repeats > (1 - _REGULAR) * len(order) else order
