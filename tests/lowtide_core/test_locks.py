import contextlib
import sqlite3

from lowtide_core.locks import is_locked, locked


def test_only_a_holder_counts_and_not_someone_who_is_looking(tmp_path):
    path = tmp_path / "a ?#%20 lock"
    assert not is_locked(path) and not path.exists()
    with locked(path, ""):
        assert is_locked(path)
    with contextlib.closing(sqlite3.connect(path)) as looker:
        looker.executescript("BEGIN; SELECT * FROM sqlite_master")
        assert not is_locked(path)
