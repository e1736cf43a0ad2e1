"""Replays every mode, strategy and recipe here and in another checkout, and compares what they give.

Usage: python benchmarks/robustness/against_checkout.py OTHER_CHECKOUT

Models, schedules and every activity but traffic must be the same. Traffic follows the size of the messages.
Against release 0.1.0, both sides use its links and do not scale the profiles: the changelog says how these differ.
That release also divided a split model's work by another rule, so there the halves and their waiting are not compared.
It counted some work's seconds again as idle time, so `idle` may be lower here, but not higher.
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from argparse import ArgumentParser, RawTextHelpFormatter
from pathlib import Path

MODES = ("fa-d", "fa", "cfa", "split", "centralized")
STRATEGIES = "ca-fcs ca-fcs-periodic ca-cs random round-robin planned oort eafl cefl power-of-choice"
TRAFFIC = ("upload", "download", "peer", "communication", "total")
TOLERANCES = {"idle": 1e-4}  # a replay's round ends a microsecond after its last work
SMALL = {"rounds": 8, "fleet.devices": 8, "selection.per_round": 3, "training.epochs": 2, "data.samples_per_device": 21}
VARIANTS = [
    {"aggregation.optimizer": "adam", "compression.upload": "top-k:0.1", "compression.download": "half"},
    {"model.name": "resnet18", "rounds": 3, "training.epochs": 1, "compression.upload": "blocks:4"},
    {"model.name": "lenet", "split.cut": 1, "compression.upload": "rotated:3", "data.partition": "dirichlet"},
    {"reinforcement.environment": "robot-grid", "reinforcement.steps": 60, "data.samples_per_device": None},
    {"data.stages": ["sample", "sample"], "data.stage_rounds": 3, "fleet.share_details": False},
    {"data.validation": 0.1, "fleet.grids": ["GB", "DE"], "fleet.link": "lte"},
]


def cases():
    for mode, strategy, recipe in itertools.product(MODES, STRATEGIES.split(), ("plain", "frugal")):
        yield {"mode": mode, "selection.strategy": strategy, "recipe": recipe}
    for mode, variant in itertools.product(MODES, VARIANTS):
        yield {"mode": mode} | variant


def replay_all(link_prefix):
    import lowtide

    results = {}
    for case, train in itertools.product(cases(), (True, False)):
        settings = {key: value for key, value in (SMALL | case).items() if value is not None}
        if link_prefix is not None:
            settings |= {"fleet.link": link_prefix + settings.get("fleet.link", "wifi"), "fleet.fixed_share": 1}
        with tempfile.TemporaryDirectory() as out:
            try:
                run = lowtide.replay(None, settings, out=out, workers=1, train=train)
            except lowtide.Refused:
                continue
            rounds = [(r.devices, r.accuracy, r.loss, r.merged, r.flags) for r in run.rounds]
            results[f"{case} {train=}"] = [run.summary.model_sha256, rounds, run.summary.grams]
    return results


def replay_in(checkout, link_prefix):
    folders = [checkout, *(checkout / name for name in ("coordinator", "broker", "profiles"))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders[: 1 if is_flat(checkout) else 4]))}
    command = [sys.executable, __file__, "--replay", json.dumps(link_prefix)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE).stdout)


def is_flat(checkout):
    return (checkout / "coordinator" / "__init__.py").exists()


def compare(before, after, *, is_release):
    differing, traffic = sorted(before.keys() ^ after.keys()), {}
    for case in before.keys() & after.keys():
        (*old, old_grams), (*new, new_grams) = before[case], after[case]
        free = TRAFFIC + ("training", "server", "idle") * ("'mode': 'split'" in case and is_release)
        free += ("idle",) * (is_release and new_grams["idle"] < old_grams["idle"])
        moved = [
            k for k, g in old_grams.items() if k not in free and abs(new_grams[k] - g) > TOLERANCES.get(k, 1e-9) * g
        ]
        if moved := ["model"] * (old[0] != new[0]) + ["rounds"] * (old[1] != new[1]) + moved:
            differing.append(f"{case}: {', '.join(moved)}")
        traffic[case] = abs(new_grams["communication"] - old_grams["communication"]) / old_grams["total"]
    print(*differing, f"{len(after)} runs, {len(differing)} differ.", sep="\n")
    ordered = sorted(traffic, key=traffic.get)
    print(f"Traffic moves the total by {traffic[ordered[len(ordered) // 2]]:.3%} in the median run,")
    print(f"and by {traffic[ordered[-1]]:.3%} at most: {ordered[-1]}")
    return bool(differing)


if __name__ == "__main__":
    ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter).parse_known_args()  # for --help
    if sys.argv[1] == "--replay":
        print(json.dumps(replay_all(json.loads(sys.argv[2]))))
    else:
        other, here = Path(sys.argv[1]).resolve(), Path(__file__).resolve().parents[2]
        prefixes = ("", "savazzi-") if is_flat(other) else (None, None)
        sys.exit(compare(*map(replay_in, (other, here), prefixes), is_release=is_flat(other)))
