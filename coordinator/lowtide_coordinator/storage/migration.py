"""The tables of a run's record, and their upgrade from format 1, which release 0.1.0 stored."""

import json
import re
import sqlite3
from dataclasses import fields, replace
from typing import Any, Literal, cast

import safetensors.numpy

from lowtide_coordinator.accounting.cursor import LedgerCursor
from lowtide_coordinator.aggregation.global_model import checkpoint_key, pack_checkpoint
from lowtide_coordinator.config.experiment import ServerRatios
from lowtide_coordinator.config.resolved import ResolvedExperiment
from lowtide_core import format_1
from lowtide_core.learning.tensors import ModelSpec
from lowtide_core.learning.workloads import open_workload
from lowtide_core.protocol import records
from lowtide_core.runtime.blob_store import BlobStore

TABLES = (
    "properties (key TEXT PRIMARY KEY, value)",
    "devices (device_index INTEGER PRIMARY KEY, record BLOB)",
    "committed_rounds (round INTEGER PRIMARY KEY, record BLOB)",
)
_HASHED_FILES = {"model file": "model.name file", "strategy file": "selection.strategy file"}
_HASHED_FILES |= {name: f"split.{name}" for name in ("production file", "demand_response file")}


def upgrade_tables(database: sqlite3.Connection, schema: Literal["main", "temp"]) -> None:
    """In one transaction. Into "temp", it changes nothing on the disk, and serves a reader alone."""

    def upgraded(packed: bytes) -> Any:
        return format_1.upgrade_fields(records.parse(packed))

    with database:
        database.execute("BEGIN")
        properties = dict(database.execute("SELECT * FROM facts"))
        properties["description"] = json.dumps(_upgrade_description(json.loads(properties["description"])))
        properties["progress"] = records.pack(upgraded(properties["progress"]))
        members = database.execute("SELECT * FROM members")
        devices = [(index, records.pack(_upgrade_device(upgraded(record)))) for index, record in members]
        rounds = [(round, records.pack(upgraded(record))) for round, record in database.execute("SELECT * FROM rounds")]
        for table, rows in zip(TABLES, (list(properties.items()), devices, rounds), strict=True):
            database.execute(f"CREATE TABLE {schema}.{table}")
            database.executemany(f"INSERT INTO {table.split()[0]} VALUES (?, ?)", rows)
        if schema == "temp":
            database.execute(
                "CREATE TEMP VIEW ledger AS SELECT *, 'extra' AS boundary, NULL AS start, NULL AS end FROM main.ledger"
            )
        else:
            for column in ("boundary DEFAULT 'extra'", "start", "end"):
                database.execute(f"ALTER TABLE ledger ADD COLUMN {column}")
            for statement in ("DROP TABLE facts", "DROP TABLE members", "DROP TABLE rounds", "PRAGMA user_version = 2"):
                database.execute(statement)


def upgrade_blobs(blobs: BlobStore, spec: ModelSpec) -> None:
    """Do this before the tables. The old blobs stay until the next round commits."""
    format_1.upgrade_blobs(blobs, spec)
    for key in blobs.keys():  # noqa: SIM118
        if match := re.fullmatch(r"state-(\d+)\.safetensors", key):
            state = format_1.name_tensors(safetensors.numpy.load(cast(bytes, blobs.get(key))), spec)
            model = {tensor.name: state.pop(tensor.name) for tensor in (*spec.parameters, *spec.buffers)}
            blobs.put(checkpoint_key(int(match[1])), pack_checkpoint({"model": model, "state": state}), durable=True)


def with_format_1_scaling(resolved: ResolvedExperiment) -> ResolvedExperiment:
    """Without a counted step, recordings are scaled by release 0.1.0's rule, so that one run has one rule."""
    spec = replace(resolved.workload.spec, step=None)
    resolved = replace(resolved, workload=open_workload(resolved.workload.config, spec))
    config = replace(resolved.config, model_spec=spec, mode_settings=resolved.mode.settings(resolved))
    return replace(resolved, config=config)


def _upgrade_description(old: dict[str, Any]) -> dict[str, Any]:
    """It keeps its `format`, which says what release began the run."""
    kind, mode_info = old.pop("venue").replace("rehearsal", "dry-run"), old.pop("facts", {})
    hashes = {_HASHED_FILES.get(name, name): digest for name, digest in old["hashes"].items()}
    server = old["experiment"]["server"]  # it stored the defaults as if they had been set
    server |= {key: None for key, default in ServerRatios()._asdict().items() if server[key] == default}
    return old | {"kind": kind, "mode_info": mode_info, "hashes": hashes}


def _upgrade_device(old: dict[str, Any]) -> dict[str, Any]:
    connection = "awake" if old.pop("awake", False) else "asleep" if old.get("lease_s") else "offline"
    flags = {"finished": old.pop("closed", False), "late": old.pop("absent", False), "unable": old.get("problem")}
    participation = next(filter(flags.get, flags), "active" if "estimates" in old else "joining")
    cursor = {each.name: old.pop(each.name) for each in fields(LedgerCursor) if each.name in old}
    return old | {"connection": connection, "participation": participation, "ledger": cursor}
