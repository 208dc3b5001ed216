"""Where a file declares a name, and where it uses it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from gridkit.extensions.repairs.lookup.scopes import Outline, Scope, without_angles
from gridkit.extensions.repairs.lookup.std_names import ANY_COUNT
from gridkit.extensions.repairs.source import Source

Role = Literal["function", "member", "variable", "use"]

_QUALIFIER = re.compile(r"(?:\b(?!return\b|else\b)(\w+) ?)?::\s*(?:template\s+)?$")
_OPENING = re.compile(r"\s*(?:<(?!<)[^;(){}]*?>\s*)??(?:<<<[^;]*?>>>\s*)?\(")
_NO_TYPE = r"(?:return|else|do|case|throw|new|using|and|or|not)\b"
_ENDS_IN_TYPE = re.compile(rf"\b(?!{_NO_TYPE})\w+[\s*&]+$")
_IS_TYPE = re.compile(rf"(?!.*\b{_NO_TYPE})[\w\s:]*\w[\s*&]+", re.S)
_BODY = re.compile(r"[\s\\]*(?:(?:const|noexcept)[\s\\]*)*(?:->[^;{]*)?\{")
_PARAMETER = re.compile(r"\s*(?:const\s+)?(?:float|double|int|unsigned|long)\b(?!\s*\()")


@dataclass(frozen=True, eq=False)
class Mention:
    source: Source
    start: int
    spelling: str
    role: Role
    scope: Scope
    head: str  # The statement before the name.
    qualifier: str | None  # "b" for a::b::name, and "" for ::name.
    arguments: tuple[str, ...] | None  # Or parameters. None without brackets.
    has_body: bool

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @cached_property
    def counts(self) -> range:
        """How many arguments it may take or pass."""
        if self.arguments is None or re.search(r"\.\.\.|__VA_ARGS__", "".join(self.arguments)):
            return ANY_COUNT
        optional = sum("=" in each for each in self.arguments) if self.role != "use" else 0
        return range(len(self.arguments) - optional, len(self.arguments) + 1)

    def shares_a_count(self, counts: range) -> bool:
        return max(self.counts.start, counts.start) < min(self.counts.stop, counts.stop)


def _split(code: str, text: str) -> tuple[str, ...]:
    """`text` tells a lone string, which `code` has lost, from no argument."""
    if re.fullmatch(r"\s*(?:void\s*)?", text):
        return ()
    parts, depth = [""], 0
    for character in without_angles(code):
        depth += (character in "([{") - (character in ")]}")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return tuple(part.strip() for part in parts)


def _role(scope: Scope, head: str, arguments: tuple[str, ...] | None, has_body: bool) -> Role:
    in_brackets = head.count("(") > head.count(")")
    if not in_brackets and scope.kind != "block" and re.search(r"\)\s*:(?!:)[^?]*$", head):
        return "use" if "?" in head else "member"  # In a constructor's list.
    if has_body and scope.kind == "namespace" and not in_brackets:
        return "function"
    if not _ENDS_IN_TYPE.search(head):
        return "use"
    if arguments is None:
        return "member" if scope.kind == "class" and not in_brackets else "variable"
    if in_brackets or "=" in head:
        return "use"
    if scope.kind == "class" and not re.search(r"\bfriend\b", head):
        return "member"
    if scope.kind in ("namespace", "class") or has_body:
        return "function"
    if not _IS_TYPE.fullmatch(head) or head.rstrip().endswith(("*", "&")):
        return "use"  # Such as `weight * lerp(a, b, t)` in a list.
    return "function" if arguments and _PARAMETER.match(arguments[0]) else "variable"


def _all_mentions(outline: Outline, pattern: str) -> Iterator[Mention]:
    source = outline.source
    for found in re.finditer(rf"\b(?:{pattern})\b", source.code):
        scope = outline.scope_at(found.start())
        if scope.kind == "directive":
            continue
        head = outline.head(found.start())
        if re.search(r"(?:\.|->)\s*(?:template\s+)?$", head[-40:]):
            continue
        opening = _OPENING.match(source.code, found.end())
        closing = source.closing(opening.end() - 1) if opening else None
        arguments, has_body = None, False
        if opening and closing:
            inside = slice(opening.end(), closing)
            arguments = _split(source.code[inside], source.text[inside])
            has_body = bool(_BODY.match(source.code, closing + 1))
        plain = without_angles(head)
        qualified = _QUALIFIER.search(plain)
        qualifier = (qualified[1] or "") if qualified else None
        role = "use" if qualified else _role(scope, plain, arguments, has_body)
        yield Mention(
            source, found.start(), found[0], role, scope, head, qualifier, arguments, has_body
        )


def _lifetime(variable: Mention) -> range:
    """That of a parameter ends with the body that follows its list."""
    source, head = variable.source, variable.head
    if head.count("(") <= head.count(")"):
        return range(variable.start, variable.scope.end)
    following = re.compile(r"[;{]" if "for" not in head.split("(")[0].split() else r"\{")
    body = following.search(source.code, variable.start)
    end = source.closing(body.start()) if body and body[0] == "{" else None
    return range(variable.start, end or variable.start)


def mentions(outline: Outline, pattern: str) -> list[Mention]:
    """Without the uses of variables, and members that follow a dot or an arrow."""
    found = list(_all_mentions(outline, pattern))
    hidden = [_lifetime(each) for each in found if each.role == "variable"]

    def is_variable(mention: Mention) -> bool:
        is_plain_use = mention.role == "use" and mention.qualifier is None
        return is_plain_use and any(mention.start in lifetime for lifetime in hidden)

    return [each for each in found if not is_variable(each)]
