"""The two ways in which a command ends badly."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class Refused(ValueError):
    """Input that cannot be used. The message names the cause and the cure. Exit status 2."""


class Failed(RuntimeError):
    """Work that was accepted and could not be finished. Exit status 1."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refused(message)


@contextlib.contextmanager
def refusing_failure(what: str, cure: str = "") -> Iterator[None]:
    """Turns any exception from a user's code into Refused, with what failed, the error and the cure."""
    try:
        yield
    except Refused:
        raise
    except Exception as error:
        raise Refused(f"{what} ({type(error).__name__}: {error}). {cure}".strip()) from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to `word`, or else all of them."""
    words = {word.lower(): word for word in sorted(known)}
    nearest = difflib.get_close_matches(word.lower(), words, n=1)
    return f"Did you mean '{words[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(words.values())}."
