import re
from typing import Any

from lowtide_core.accounting.units import DAY_S, HOUR_S
from lowtide_core.errors import require
from lowtide_core.grid.readers.units import unit_factor
from lowtide_core.grid.series import Readings
from lowtide_core.grid.services import Service, instant, series_of
from lowtide_core.grid.services._http import Rejected, base_url, basic, get, secret
from lowtide_core.grid.signal import SignalInfo, format_time
from lowtide_core.grid.spec import SignalSpec

_LOGIN = ("WATTTIME_USERNAME", "WATTTIME_PASSWORD")


class WattTime(Service):
    """WattTime, API v3: `watttime:CAISO_NORTH`. Its rates are marginal, unless the source says `#average`."""

    title = "WattTime"
    refresh_s = 300.0
    credentials = _LOGIN
    _token = ""

    def __init__(self, place: str, source: SignalSpec) -> None:
        require(re.fullmatch(r"[\w-]+", place, re.ASCII), "Name a region of WattTime, as in watttime:CAISO_NORTH.")
        require(source.basis != "lifecycle", "WattTime gives direct emissions, not life-cycle ones.")
        self.url = base_url("LOWTIDE_WATTTIME_URL", "https://api.watttime.org")
        self._region, marginal = place.upper(), source.marginal is not False
        self.info = SignalInfo(f"watttime:{self._region}", "service", "direct", marginal, self._region)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_token"}

    def latest(self, now: float) -> list[Readings]:
        past = self.between(now - DAY_S, now)
        # Only marginal rates are forecast.
        return [past, self._get("forecast", horizon_hours=72)] if self.info.marginal else [past]

    def between(self, start: float, end: float) -> Readings:
        return self._get("historical", start=format_time(start - HOUR_S), end=format_time(end))

    def _get(self, path: str, **query: str | int) -> Readings:
        query |= {"region": self._region, "signal_type": "co2_moer" if self.info.marginal else "co2_aoer"}
        old_token = self._token  # read once: the refreshing thread may replace it
        self._token = token = old_token or self._log_in()
        try:
            url, bearer = f"{self.url}/v3/{path}", {"Authorization": f"Bearer {token}"}
            readings = get(self.title, url, lambda reply: self.read(reply, self._region), query, bearer)
        except Rejected as error:
            if error.status != 401 or not old_token:
                raise
            self._token = ""  # it lasts half an hour
            return self._get(path, **query)
        require(readings.marginal == self.info.marginal, f"{self.title} sent another signal than was asked for.")
        return readings

    def _log_in(self) -> str:
        try:
            return get(self.title, f"{self.url}/login", lambda reply: str(reply["token"]), None, self._login_header())
        except Rejected as error:
            raise Rejected(f"{error} Check {' and '.join(_LOGIN)}.", error.status) from None

    def _login_header(self) -> dict[str, str]:
        return {"Authorization": basic(*(secret(variable, self.title) for variable in _LOGIN))}

    @staticmethod
    def read(reply: Any, place: str | None) -> Readings | None:
        if "meta" not in reply or "data" not in reply:
            return None
        meta, rows = reply["meta"], reply["data"]
        region, factor = str(meta["region"]), unit_factor(meta["units"])
        require(place is None or place.upper() == region.upper(), f"The reply is for the region {region}, not {place}.")
        if rows and "forecast" in rows[0]:  # forecasts of the past, of which the latest for each time counts
            rows = [row for issue in sorted(rows, key=lambda row: row["generated_at"]) for row in issue["forecast"]]
        step_s = meta["data_point_period_seconds"]
        series = series_of([(at := instant(row["point_time"]), at + step_s, row["value"]) for row in rows], factor)
        actuals, forecasts = (None, series) if any(key.startswith("generated_at") for key in meta) else (series, None)
        return Readings(actuals, forecasts, "direct", meta["signal_type"] == "co2_moer", region)


SERVICE = WattTime
