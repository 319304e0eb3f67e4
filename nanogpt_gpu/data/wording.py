"""Lists and counts, as messages give them."""

from collections.abc import Iterable


def listed(items: Iterable[str], most: int = 10) -> str:
    items = list(items)
    return ", ".join(items[:most]) + (f" and {len(items) - most:,} more" if len(items) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def printable(text: str) -> str:
    """With control characters spelt out, as a file's name must not steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
