"""What a repair is made of, and the two general kinds: a rewrite and a compatibility header."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.log import Error
from gridkit.extensions.repairs.source import Source, Tree

# The folder, on the include path and in a patch, of the files in headers/.
OURS = "gridkit_compat"


@dataclass(frozen=True)
class Replace:
    source: Source
    start: int
    end: int
    text: str


@dataclass(frozen=True)
class Include:
    source: Source
    header: str


@dataclass(frozen=True)
class StandIn:
    """A header in the overlay, under the name of one that is gone. It includes `successor`."""

    source: Source
    header: str
    successor: str


Action = Replace | Include | StandIn


@dataclass(frozen=True)
class Rule:
    name: str
    why: str

    def foresee(self, tree: Tree, installed: Installed) -> Iterator[Action]:
        """What is certain to be needed, before any compile."""
        return iter(())

    def answer(self, error: Error, tree: Tree, installed: Installed) -> Iterator[Action]:
        """What cures this error, if it is of this rule's kind."""
        return iter(())


@dataclass(frozen=True)
class Rewrite(Rule):
    """Replaces `old` with `new`, in which \\1 is a group, outside comments and strings."""

    old: str
    new: str | Callable[[re.Match[str]], str]
    error: str  # Found in the compiler's message.
    # Whether `old` cannot compile here. Without it, the rule waits for the error.
    is_gone: Callable[[Installed], bool] | None = None
    unless_defined: str = ""  # Names that a project may supply itself.
    needs: str = ""  # A header for `new`.
    on_its_line: bool = False  # For an `old` that may be sound elsewhere.

    def _rewrite(self, source: Source, code: str, span: tuple[int, int]) -> Iterator[Action]:
        for found in re.compile(self.old).finditer(code, *span):
            if source.is_in_directive(found.start()):
                continue

            # Groups are taken from the text, because `code` has lost its strings.
            def group(reference: re.Match[str], found: re.Match[str] = found) -> str:
                return source.text[slice(*found.span(int(reference[1])))]

            template = self.new(found) if callable(self.new) else self.new
            yield Replace(source, *found.span(), re.sub(r"\\(\d)", group, template))
            if self.needs:
                yield Include(source, self.needs)

    def foresee(self, tree: Tree, installed: Installed) -> Iterator[Action]:
        if not (self.is_gone and self.is_gone(installed)):
            return
        if self.unless_defined and _may_come_from_elsewhere(self.unless_defined, tree):
            return
        for source in tree.built:
            yield from self._rewrite(source, source.live_code, (0, len(source.text)))

    def answer(self, error: Error, tree: Tree, installed: Installed) -> Iterator[Action]:
        if not re.search(self.error, error.message):
            return
        if self.on_its_line:
            source = error.source
            yield from self._rewrite(source, source.code, source.line_span(error.line))
            return
        # nvcc reports where a macro is used, and the macro may be in a header.
        together = tree.with_includes(error.source)
        if self.unless_defined and any(s.defines(self.unless_defined) for s in together):
            return  # The uses mean the project's own.
        for source in together:
            yield from self._rewrite(source, source.code, (0, len(source.text)))


def _may_come_from_elsewhere(names: str, tree: Tree) -> bool:
    """From the project itself, a -D in its build files, or a library with such macros."""
    libraries = re.compile(r"glog/|absl/|dmlc/|caffe/|tensorflow/|doctest")
    included = (include[2] for source in tree.built for include in source.includes())
    return (
        tree.defines(names)
        or bool(re.search(names, tree.build_script))
        or any(map(libraries.match, included))
    )


@dataclass(frozen=True)
class Supply(Rule):
    """Adds one of the files in headers/ to a source that uses `names`."""

    header: str
    names: str
    is_gone: Callable[[Installed], bool] | None = None
    error: str = ""  # For an error that does not call one of `names` unknown.

    def foresee(self, tree: Tree, installed: Installed) -> Iterator[Action]:
        if not (self.is_gone and self.is_gone(installed)):
            return
        for source in tree.built:
            used = set(re.findall(rf"\b(?:{self.names})\b", source.live_code))
            if used and not any(tree.defines(name.rpartition(":")[2]) for name in used):
                yield Include(source, f"{OURS}/{self.header}")

    def answer(self, error: Error, tree: Tree, installed: Installed) -> Iterator[Action]:
        is_unknown = any(re.fullmatch(self.names, name) for name in error.unknown_names)
        if is_unknown or (self.error and re.search(self.error, error.message)):
            yield Include(error.source, f"{OURS}/{self.header}")


def renaming(
    name: str, why: str, names: dict[str, str], is_gone: Callable[[Installed, str], bool]
) -> list[Rule]:
    """A rule for each name, since a project or a version may have some and lack others."""

    def rule(old: str, new: str) -> Rule:
        word = rf"\b{old}\b"
        return Rewrite(name, why, word, new, word, lambda found: is_gone(found, old), old)

    return [rule(old, new) for old, new in names.items()]


# The expression before a member, such as `items[i].second` in `items[i].second.type()`.
OBJECT = r"(?<![\w.>:\])])(?:\w+(?:\(\)|\[\w+\])*(?:\.|->|::))*\w+(?:\(\)|\[\w+\])*"
# A list of arguments, with brackets up to two deep.
ARGUMENTS = r"(?:[^()]|\((?:[^()]|\([^()]*\))*\))*"
