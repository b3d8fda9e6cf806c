"""Finds the name that a user probably meant."""

from collections.abc import Iterable


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The name that `word` is a misspelling or the last part of."""
    import difflib  # Only an error or a warning needs it.

    word, names = word.casefold(), {name.casefold(): name for name in sorted(known)}
    endings = [name for name in names if name.endswith(f".{word}")]
    return next((names[name] for name in endings or difflib.get_close_matches(word, names, 1, cutoff)), None)


def suggestion(word: str, known: Iterable[str], form: str = "{!r}") -> str:
    """A sentence to add to a message, with the nearest name in that form; or nothing."""
    return f" Did you mean {form.format(found)}?" if (found := nearest(word, known)) else ""
