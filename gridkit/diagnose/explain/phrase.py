"""A pattern for one message, which still matches where the message was wrapped."""

import functools
import re

# Of a regular expression, the parts that stand for more than one text.
_CLASS = re.compile(r"\\[A-Za-z]|\[(?:\\.|[^]\\])*\]")
_INNER_GROUP = re.compile(r"\([^()]*\)")
_OPTIONAL = re.compile(r".(?:[?*]|\{[\d,]+\})\??")
_ESCAPED = re.compile(r"\\(\W)")
_OPERATOR = re.compile(r"[.^$+]")
_ANYTHING = "\0"
_SHORTEST_KEYWORD = 4
_AS_TEXT = 0xE000  # Added to an escaped character, so that the later steps take it for a letter.


def _keywords(pattern: str) -> list[bytes]:
    """The texts that every match holds, in lower case and without spaces."""
    rest = _ESCAPED.sub(lambda escaped: chr(_AS_TEXT + ord(escaped[1])), pattern)
    rest = _CLASS.sub(_ANYTHING, rest)
    while _INNER_GROUP.search(rest):
        rest = _INNER_GROUP.sub(_ANYTHING, rest)
    if "|" in rest:
        raise ValueError(f"expected | only inside a group, found {pattern!r}. Write two patterns.")
    rest = _OPERATOR.sub(_ANYTHING, _OPTIONAL.sub(_ANYTHING, rest))
    texts = [
        text for text in rest.replace(" ", "").split(_ANYTHING) if len(text) >= _SHORTEST_KEYWORD
    ]
    if not texts:
        raise ValueError(
            f"expected {_SHORTEST_KEYWORD} plain characters in a row outside any group, found "
            f"{pattern!r}. Write a pattern for each alternative."
        )
    return [bytes(ord(character) % _AS_TEXT for character in text).lower() for text in texts]


class Phrase:
    """A regular expression that ignores case, and in which a space stands for any number of them.

    Searching for plain text is far faster, so only lines with the `keywords` are given to it.
    """

    def __init__(self, pattern: str) -> None:
        self.pattern = pattern
        self.keywords = _keywords(pattern)

    def search(self, text: str) -> re.Match[str] | None:
        return self._compiled.search(text)

    @functools.cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern.replace(" ", r"\s*"), re.IGNORECASE | re.ASCII)
