"""A profile, as text for a terminal."""

from collections.abc import Sequence

from lowtide_core.accounting.cost import OWN_WORK
from lowtide_profiles.profile import Profile
from lowtide_profiles.scaling import FIXED_SHARE


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe(profile: Profile) -> str:
    power = f"{profile.active_watts:g} W active, {profile.idle_watts:g} W idle, {profile.sleep_watts:g} W asleep"
    facts = [("name", profile.name), ("source", profile.source), ("covers", profile.covers), ("power", power)]
    facts.append(("fixed cost", _fixed_cost(profile)))
    facts.append(("step overhead", f"as much as {profile.step_overhead_macs / 1e6:,.0f} million multiply-accumulates"))
    if profile.assumed:
        facts.append(("assumed", ", ".join(profile.assumed)))
    if profile.cuts:
        facts.append(("cuts", ", ".join(sorted({cut.model for cut in profile.cuts}))))
    rows: list[Sequence[str]] = [
        ("data set", "model", "samples", "epochs", "batch", "joules", "seconds", "spread", "figure")
    ]
    for each in profile.workloads:
        sizes = map(str, (each.samples, *(("-", "-") if each.dataset == OWN_WORK else (each.epochs, each.batch_size))))
        seconds = "-" if each.seconds is None else f"{each.seconds:.3g}"
        spread = "-" if each.spread is None else f"{each.spread:.1%} over {each.repeats}"
        origin = "modelled" if each.modelled else "recorded"
        model = f"{each.model}, partly frozen" if each.work_size.frozen else each.model
        rows.append((each.dataset, model, *sizes, f"{profile.joules_of(each):.4g}", seconds, spread, origin))
    return f"{columns(facts)}\n\n{columns(rows)}"


def _fixed_cost(profile: Profile) -> str:
    if profile.fixed_joules and not profile.fixed_share:
        return f"{profile.fixed_joules:g} J of a round"
    if profile.fixed_share is None:
        return f"{FIXED_SHARE:.0%} of a round, by default"
    return f"{profile.fixed_share:.0%} of a round"
