import contextlib

import pytest

from lowtide.runner import working_folder as module
from lowtide.runner.working_folder import working_folder


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_an_app_reads_its_own_files_and_writes_only_into_its_run(tmp_path):
    own = {"model.pt": "earlier", "outputs/log": "earlier", "data/rows": "1 2", ".env": "KEY", "runs/1/run.sqlite": ""}
    app = make(tmp_path / "app", own)
    with working_folder(folder := app / "runs/1/app", app, tmp_path / "aside"):
        assert (folder / "data/rows").read_text() == "1 2" and (folder / ".env").is_symlink()
        make(folder, written := {"model.pt": "new", "outputs/other": "new"})
    assert files_in(folder) == written and sorted(path.name for path in folder.iterdir()) == ["model.pt", "outputs"]
    assert files_in(app) == own | {f"runs/1/app/{name}": text for name, text in written.items()}


@pytest.mark.parametrize("catches_up", [True, False])
def test_a_resumed_server_starts_afresh_and_no_earlier_file_is_lost(tmp_path, catches_up):
    app = make(tmp_path / "app", {"notes": "original"})
    folder = make(tmp_path / "out", earlier := {"history": "1 2 3", "clients/head": "mine", "notes": "a client's"})
    with contextlib.suppress(ZeroDivisionError), working_folder(folder, app, tmp_path / "aside") as put_back:
        assert files_in(folder) == {"notes": "original"}
        make(folder, {"history": "1 2"})
        put_back() if catches_up else 1 / 0
    assert files_in(folder) == earlier | ({"history": "1 2"} if catches_up else {})


def test_what_is_too_much_to_copy_is_linked_and_stays_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_MAX_BYTES", 5)
    monkeypatch.setattr(module, "_MAX_FILES", 8)
    app = make(tmp_path / "app", own := {"large": "123456", "small": "1"} | {f"images/{n}": "" for n in range(9)})
    with working_folder(folder := tmp_path / "out", app, tmp_path / "aside"):
        assert {path.name for path in folder.iterdir() if path.is_symlink()} == {"large", "images"}
    assert not folder.exists() and files_in(app) == own
