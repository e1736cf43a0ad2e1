"""Writes four topics of the `fortunes` package (apt install fortunes) as text files, with one saying on each line."""

from pathlib import Path

FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ("law", "linux", "literature", "startrek")

folder = Path(__file__).with_name("fortunes")
(folder / "test").mkdir(parents=True, exist_ok=True)
for topic in TOPICS:
    sayings = (FORTUNES / topic).read_text(encoding="utf-8").split("\n%\n")[:200]
    lines = [" ".join(saying.split()) + "\n" for saying in sayings]
    test = lines[::16]
    del lines[::16]
    (folder / f"{topic}.txt").write_text("".join(lines), encoding="utf-8")
    (folder / "test" / f"{topic}.txt").write_text("".join(test), encoding="utf-8")
