"""A profile, as text for a terminal."""

from collections.abc import Sequence

from lowtide_profiles.profile import Profile


def columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def describe(profile: Profile) -> str:
    power = f"{profile.active_watts:g} W active, {profile.idle_watts:g} W idle, {profile.sleep_watts:g} W asleep"
    facts = [("name", profile.name), ("source", profile.source), ("covers", profile.covers), ("power", power)]
    if profile.fixed_share or profile.fixed_joules:
        fixed = f"{profile.fixed_share:.0%}" if profile.fixed_share else f"{profile.fixed_joules:g} J"
        facts.append(("fixed cost", f"{fixed} of a round"))
    if profile.assumed:
        facts.append(("assumed", ", ".join(profile.assumed)))
    if profile.cuts:
        facts.append(("cuts", ", ".join(sorted({cut.model for cut in profile.cuts}))))
    rows: list[Sequence[str]] = [
        ("data set", "model", "samples", "epochs", "batch", "joules", "seconds", "spread", "figure")
    ]
    for each in profile.workloads:
        sizes = map(str, (each.samples, each.epochs, each.batch_size))
        seconds = "-" if each.seconds is None else f"{each.seconds:.3g}"
        spread = "-" if each.spread is None else f"{each.spread:.1%} over {each.repeats}"
        origin = "modelled" if each.modelled else "recorded"
        rows.append((each.dataset, each.model, *sizes, f"{profile.joules_of(each):.4g}", seconds, spread, origin))
    return f"{columns(facts)}\n\n{columns(rows)}"
