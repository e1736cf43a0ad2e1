"""Fuzzes the parsers of traces, batterystats dumps, the wire and TOML settings, each for a bounded time.

It mutates the tests' valid inputs. A fault is any exception but a refusal, a warning, a result that breaks the parser's
contract, over 1 s of CPU time, or over 200 MB more memory, for an input of 256 kB at most. Faulty inputs are saved.

Usage: python -m benchmarks.robustness.fuzz [--seconds 60] [--seed 0] [--out DIR] [PARSER...]
The parsers are trace, production, schedule, dump, wire and toml.
"""

import contextlib
import io
import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from argparse import ArgumentParser, RawTextHelpFormatter
from collections import Counter
from pathlib import Path

import msgpack
import numpy as np

import lowtide
from lowtide.config.experiment_file import load_experiment
from lowtide_coordinator.config.resolved import prepare
from lowtide_core.accounting.ledger import Entry
from lowtide_core.errors import Refused
from lowtide_core.grid.readers.demand_response import read_schedule
from lowtide_core.grid.readers.power import read_series
from lowtide_core.grid.series import Series
from lowtide_core.protocol import messages, wire
from lowtide_core.protocol.arrays import pack_arrays, unpack_arrays
from lowtide_core.protocol.records import Malformed
from lowtide_core.runtime.policy import DRY_RUN
from lowtide_profiles.grids import open_signal
from lowtide_profiles.importing import import_dump
from tests.lowtide_core.grid import test_exports, test_traces
from tests.profiles import test_batterystats

MAX_BYTES, MAX_CPU_S, MAX_MEMORY_KB = 256 << 10, 1, 200_000
WORDS = [
    *("0", "-1", "1e999", "1e308", "nan", "inf", "24:00", "00:00", "02:30", "+25:99", "Z", "T", "%", "mW", "Wh", "/m2"),
    *("0001-01-01", "9999-12-31T23:59-14:00", "2024-02-29", "2024-03-31", "UTC", "CET", "(CEST)", "Europe/Berlin"),
    *("US/..", "end", "from", "month", "day", "year", "hour", "unit", "zone", "UID", "u0a1:", "cpu="),
    *",;\t|\"'\n\r\0 .:-#=[]{}()\\²٣½\ufeff",
    " - ",
    "9" * 400,
    "9" * 5000,
]
VALUES = [None, True, -1, 0, 2**63, 1e300, float("nan"), "", "x" * 3000, b"", [], {}, [[]], [2**62] * 28_000]
OPTIONS = ["", "", "#tz=UTC", "#tz=Europe/Berlin", "#times=end#tz=America/Santiago", "#legacy", "#year=2024#tz=UTC"]


class TooSlow(BaseException):
    """Not an Exception, so that no parser's handler takes it."""


def mutate(content, corpus, rng):
    for _ in range(rng.choice((1, 1, 2, 4))):
        tokens = re.findall(rb"\w+|\W", content[:4000]) or [b""]
        at = rng.randrange(len(tokens))
        before, after = b"".join(tokens[:at]), content[len(b"".join(tokens[: at + 1])) :]
        word, stretch = rng.choice(WORDS).encode(), b"".join(tokens[at : at + rng.choice((1, 2, 5, 30))])
        match rng.randrange(8):
            case 0 | 1:
                content = before + rng.choice((word, word + tokens[at], b"", rng.choice(tokens))) + after
            case 2:
                content = content.replace(tokens[at], word[:40])
            case 3:
                content = before + rng.randbytes(1) + after
            case 4:
                content = before + (other := rng.choice(corpus))[rng.randrange(len(other)) :]
            case 5:
                content = before
            case 6:
                lines = content.split(b"\n")
                lines.insert(rng.randrange(len(lines)), lines.pop(rng.randrange(len(lines))))
                content = b"\n".join(lines)
            case 7:  # repetition is what shows quadratic work
                piece = rng.choice((stretch, word)) or b" "
                content = before + piece * (rng.choice((20, 20, 300, 100_000)) // len(piece) + 2) + after
    return content[:MAX_BYTES]


def mutate_packet(content, corpus, rng):
    """Most damage to bytes ends in msgpack, so most mutations change one value inside the packet."""

    def changed(value):
        if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
            return rng.choice(VALUES)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = changed(value[key])
        return value

    return mutate(content, corpus, rng) if rng.random() < 0.3 else msgpack.packb(changed(msgpack.unpackb(content)))


def check_series(series):
    if isinstance(series, Series):
        assert np.isfinite([series.starts, series.ends, series.values]).all()
        assert (series.starts < series.ends).all() and (series.ends[:-1] <= series.starts[1:]).all()


def check_schedule(path, options):
    assert all(each.start < each.end and 0 <= each.share <= 1 for each in read_schedule(f"{path}{options}"))


def check_dump(path, _):
    assert 0 <= import_dump(path, "u0a123").joules < float("inf")


def check_packet(path, _):
    with contextlib.suppress(Malformed):
        unpack_arrays(path.read_bytes())
    decoded = wire.decode(path.read_bytes())
    assert wire.decode(bytes(wire.encode(*decoded))) == decoded


def traces():
    tables = ["\n".join(lines) for lines in test_traces.ZONELESS.values()]
    tables += [lines if isinstance(lines, str) else "\n".join(lines) for lines in test_traces.SAVED.values()]
    tables += [text for text, *_ in (*test_exports.READ.values(), *test_exports.PRODUCED.values())]
    tables.append('{"zone": "DE", "history": [{"datetime": "2024-01-01T00:00Z", "carbonIntensity": 300}]}')
    tables.append('{"data": [{"from": "2024-01-01T00:00Z", "to": "2024-01-01T00:30Z", "intensity": {"actual": 9}}]}')
    return [text.encode() for text in tables]


def schedules():
    return [
        b"start,end,reduction\n2024-01-02T17:00Z,2024-01-02T19:00Z,0.6\n2024-01-03T17:00Z,2024-01-03T19:00Z,25%",
        b"Date,From,To,Reduction (%)\n2024-10-26,17:00,02:00,60",
        b"Window;Share\n31.03.2024 01:00 - 31.03.2024 03:00 (CET/CEST);0,6",
    ]


def dumps():
    texts = [(text + test_batterystats.DETAILS).encode() for text in test_batterystats.TEXTS.values()]
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("bugreport-a.txt"), b"DUMP OF SERVICE batterystats:\n" + texts[0], 8)
    return [*texts, packed.getvalue()]


def packets():
    resolved, payload = prepare(load_experiment(), DRY_RUN), messages.PayloadRef(bytes(32), 9)
    details = messages.Details("pixel-5", 1.0, 1.0, resolved.link, "GB", "UTC", (1, 2))
    check_in = messages.CheckIn(
        estimates=messages.Estimates(0, 1, bytes(16)),
        details=details,
        entries=(Entry(1, "training", grams=0.1),),
        result=messages.TaskResult(1, "train", 5, 0.5, payload=payload, metrics=(("f1", 0.5),)),
    )
    instructions = messages.Instructions("r", 1, 1, 0, config=resolved.config, task=messages.Task(0, "train", payload))
    others = messages.ChunkRequest(bytes(32), 1, (0, 1)), messages.ScheduleTable("r", 1, ("a",), ((0,),))
    arrays = pack_arrays({"weight": np.zeros((2, 3), np.float32)})
    return [*(bytes(wire.encode(message)) for message in (check_in, instructions, *others)), arrays]


def experiments():
    return [path.read_bytes() for path in sorted(Path(lowtide.__file__).with_name("experiments").glob("*.toml"))]


TARGETS = {
    "trace": (traces, mutate, lambda path, options: check_series(open_signal(f"{path}{options}").actuals)),
    "production": (traces, mutate, lambda path, options: check_series(read_series(f"{path}{options}"))),
    "schedule": (schedules, mutate, check_schedule),
    "dump": (dumps, mutate, check_dump),
    "wire": (packets, mutate_packet, check_packet),
    "toml": (experiments, mutate, lambda path, _: load_experiment(path)),
}


def outcome(check, path, options):
    """Whether it was read or refused, or else the fault and where it arose."""
    before_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
        check(path, options)
        result = "read"
    except (Refused, Malformed):
        result = "refused"
    except (Exception, TooSlow) as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = next((frame for frame in reversed(frames[1:]) if "lowtide_" in frame.filename), frames[-1])
        result = f"{type(error).__name__} in {Path(where.filename).name}:{where.lineno}"
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    grown_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before_kb
    return "memory" if grown_kb > MAX_MEMORY_KB * (1024 if sys.platform == "darwin" else 1) else result


def fuzz(name, seconds, seed, out):
    make_corpus, change, check = TARGETS[name]
    corpus, rng, counts, deadline = make_corpus(), random.Random(seed), Counter(), time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="error"):
        while time.monotonic() < deadline:
            content, options = change(rng.choice(corpus), corpus, rng), rng.choice(OPTIONS)
            (path := Path(scratch, "input")).write_bytes(content)
            counts[result := outcome(check, path, options)] += 1
            if result not in ("read", "refused") and counts[result] == 1:
                out.mkdir(parents=True, exist_ok=True)
                (saved := out / f"{name}-{seed}-{counts.total()}").write_bytes(content)
                print(f"{result}: {saved} {options}", flush=True)
    faults = counts.total() - counts["read"] - counts["refused"]
    print(f"{name}: {counts.total()} inputs, {counts['read']} read, {counts['refused']} refused, {faults} faults")
    return faults


def too_slow(*_):
    raise TooSlow


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__, formatter_class=RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", default=list(TARGETS))
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("fuzz-faults"))
    given = parser.parse_args()
    signal.signal(signal.SIGPROF, too_slow)
    sys.exit(bool(sum(fuzz(name, given.seconds, given.seed, given.out) for name in given.targets)))
