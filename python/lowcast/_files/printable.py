"""Text from files and arguments, made safe to show."""

import re

# Controls other than a tab and a line's end, those that reorder text, and halves of characters.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a name from a file cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_prose(text: str) -> str:
    """The same for running text, which keeps its lines, its kinds of space and its emoji."""
    return _UNSAFE.sub(lambda found: printable(found[0]), text)
