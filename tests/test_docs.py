import ast
import dataclasses
import re

import pytest

from lowtide_coordinator.config.experiment import Experiment
from lowtide_coordinator.devices.states import CONNECTION, PARTICIPATION
from tests.support import ROOT

PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")])
ARCHITECTURE = (ROOT / "docs/reference/architecture.md").read_text(encoding="utf-8")
SOURCE_ROOTS = [ROOT / root for root in (".", "coordinator", "broker", "profiles")]
PACKAGES = [folder for root in SOURCE_ROOTS for folder in root.iterdir() if (folder / "py.typed").exists()]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_that_a_page_names_exists(page):
    pattern = r"\b((?:lowtide_\w+|device_agent|benchmarks|tests|deploy|scripts|examples)/[\w/.@-]*[\w/])"
    for path in re.findall(pattern, page.read_text(encoding="utf-8")):
        assert any((root / path).exists() for root in SOURCE_ROOTS), path


def test_the_diagrams_have_exactly_the_transitions_of_the_code():
    tables = (CONNECTION, PARTICIPATION)
    coded = {(old, new, event) for table in tables for old, moves in table.items() for event, new in moves.items()}
    assert set(re.findall(r"(\w+) --> (\w+): (.+)", ARCHITECTURE)) == coded


def test_every_public_class_says_what_it_is():
    trees = {path: ast.parse(path.read_bytes()) for package in PACKAGES for path in package.rglob("*.py")}
    classes = [(path, node) for path, tree in trees.items() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert len(PACKAGES) == 6
    assert [f"{path}: {c.name}" for path, c in classes if c.name[0] != "_" and not ast.get_docstring(c)] == []


def test_every_key_of_an_experiment_is_in_the_manual():
    words = set(re.findall(r"\w+", " ".join(page.read_text(encoding="utf-8") for page in PAGES)))
    tables = [value for value in dataclasses.asdict(Experiment()).values() if isinstance(value, dict)]
    assert {key for table in tables for key in table} - words == set()
