import random
import sys

import pytest

from lowtide_core.errors import Refused
from lowtide_core.plugins import Registry, imported_files, is_users_module

THINGS = Registry("thing", "", "THING", "lowtide.things")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return f"{folder / next(iter(files))}:THING"


@pytest.mark.parametrize(
    "code",
    [
        "import utils\nTHING = lambda: utils.value()",
        "def THING():\n    from utils import value\n    return value()",
        "from .utils import value as THING",
        "import layers.deep\nTHING = layers.deep.value",
        "from layers import deep\nTHING = deep.value",
        "import layers.deep as deep\nTHING = deep.value",
        "from plain.folder import *\nTHING = value",
    ],
)
def test_a_file_imports_those_beside_it_and_an_edit_to_one_is_picked_up(tmp_path, code):
    beside = {"layers/__init__.py": "", "layers/deep.py": "from ..utils import value", "unused.py": "1 / 0"}
    name = write(tmp_path, {"main.py": code, "plain/folder.py": "from utils import value"} | beside)
    for number in (1, 2):
        write(tmp_path, {"utils.py": f"def value():\n    return {number}"})
        assert THINGS.load(name)() == number
    imported = imported_files(tmp_path / "main.py")
    assert "utils.py" in imported and "unused.py" not in imported


def test_two_folders_keep_their_own_utils_and_neither_is_seen_from_outside(tmp_path):
    code = "def THING():\n    import utils\n    return utils"
    one, other = (THINGS.load(write(tmp_path / n, {"main.py": code, "utils.py": f"NAME = '{n}'"})) for n in "ab")
    assert (one().NAME, other().NAME) == ("a", "b") and is_users_module(one().__name__)
    assert "utils" not in sys.modules and str(tmp_path / "a") not in sys.path


def test_pythons_and_lowtides_modules_are_not_shadowed_and_a_file_may_be_named_after_its_library(tmp_path):
    code = "import random, lowtide, pytest, broker\nTHING = random, lowtide.__name__, pytest, broker.MINE"
    files = {"pytest.py": code, "random.py": "1 / 0", "lowtide.py": "1 / 0", "broker.py": "MINE = 1"}
    assert THINGS.load(write(tmp_path, files)) == (random, "lowtide", pytest, 1)


def test_a_reload_starts_every_file_from_scratch_and_ignores_later_edits(tmp_path):
    code = "def THING():\n    import utils\n    utils.count += 1\n    return utils.count"
    reload = THINGS.reloader(write(tmp_path, {"main.py": code, "utils.py": "count = 0"}))
    write(tmp_path, {"utils.py": "count = 100"})
    assert [reload()(), reload()()] == [1, 1]


def test_an_error_in_an_imported_file_is_refused_with_its_name(tmp_path):
    with pytest.raises(Refused, match=r"main\.py could not be loaded: SyntaxError.*utils\.py"):
        THINGS.load(write(tmp_path, {"main.py": "import utils", "utils.py": "def"}))
