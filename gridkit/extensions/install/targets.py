"""From what the user names to the projects that are built, and the packages that pip gets."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.extensions.install import lists, pins, sources, submodules
from gridkit.extensions.install.lists import Listed
from gridkit.extensions.install.order import Order
from gridkit.system.python import commands, projects

_USUAL_LISTS = ("requirements.txt", "environment.yml", "environment.yaml")
_EXTRAS = re.compile(r"(.+?)\[([\w.,\s-]*)\]")


def _names(paths: Iterable[object]) -> str:
    names = list(map(str, paths))
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def _checkout_of(folder: Path) -> Path | None:
    folder = folder.resolve()
    return next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), None)


def _survey(root: Path) -> projects.Repository:
    """A command typed in the wrong folder must not run every setup.py that lies below it."""

    def refuse(found: str, fix: str) -> UsageError:
        message = f"expected a project or one repository, found {found}."
        return UsageError(Finding.error(Code.SETTING, str(root), message, fix))

    if projects.is_project(root):
        return projects.survey(root)
    common = (os.path.expanduser("~"), tempfile.gettempdir())
    if any(Path(each).resolve().is_relative_to(root.resolve()) for each in common):
        raise refuse("a folder for everything", "Give the folder of the repository that you mean.")
    found = projects.survey(root)
    checkouts = sorted(set(filter(None, map(_checkout_of, found.extensions))))
    if len(checkouts) > 1 and not _checkout_of(root):
        fix = f"Name those that you mean. It holds {_names(checkouts)}."
        raise refuse(f"{len(checkouts)} repositories", fix)
    return found


@dataclass
class Wanted:
    template: Order  # The options that all share.
    orders: list[Order] = field(default_factory=list)
    named: list[str] = field(default_factory=list)  # Requirements from lists.
    options: list[str] = field(default_factory=list)  # The lists' own, for pip.
    notes: list[Finding] = field(default_factory=list)

    def keeping_wheels_in(self, folder: Path | None) -> "Wanted":
        orders = [replace(order, wheel_dir=folder) for order in self.orders]
        return replace(self, template=replace(self.template, wheel_dir=folder), orders=orders)

    def _order(self, order: Order) -> None:
        for number, other in enumerate(self.orders):
            if other.identity == order.identity:
                self.orders[number] = replace(other, editable=other.editable or order.editable)
                return
        self.orders.append(order)

    def add(self, target: str, editable: bool = False) -> None:
        order = replace(self.template, target=target, editable=editable)
        found = not os.path.exists(os.path.expanduser(target)) and _EXTRAS.fullmatch(target)
        if found and os.path.exists(os.path.expanduser(found[1])):
            order = replace(order, target=found[1], extras=tuple(re.findall(r"[\w.-]+", found[2])))
        folder = Path(os.path.expanduser(order.target))
        if re.fullmatch(r"torch\s*([=<>~!@].*)?", target) and not folder.exists():
            message, fix = "expected an extension, found torch itself.", "Install that with pip."
            raise UsageError(Finding.error(Code.SETTING, target, message, fix))
        if order.target and folder.is_dir():
            self._add_repository(folder, order)
        elif sources.local_project(order.target) is None and editable:
            message = "expected a folder to install as editable, found something else."
            fix = "Clone or unpack it, and give that folder."
            raise UsageError(Finding.error(Code.SETTING, target, message, fix))
        else:
            self._order(order)

    def add_list(self, path: Path) -> None:
        listed = lists.read(path, Listed())
        self.options += listed.options
        self.named += listed.named
        self._add_sources(listed, self.template)
        if listed.of_conda:
            message = f"only its pip part is installed, and not {_names(listed.of_conda)}."
            self.notes.append(Finding.note(Code.NOT_INSTALLED, str(path), message))

    def _add_sources(self, listed: Listed, template: Order) -> None:
        template = replace(template, pip_arguments=(*template.pip_arguments, *listed.options))
        for source, editable in listed.sources:
            found = _EXTRAS.fullmatch(source)
            path, extras = found.groups() if found and os.path.isabs(source) else (source, "")
            order = replace(template, target=path, extras=tuple(re.findall(r"[\w.-]+", extras)))
            if not os.path.isabs(path) or os.path.isfile(path):
                self._order(replace(order, editable=False, only_if_extension=True))
            elif submodule := self._submodule_at(Path(path)):
                self._order(replace(order, target=submodule.requirement, editable=False))
            elif sources.local_project(path):
                self._order(replace(order, editable=editable or template.editable))

    @staticmethod
    def _submodule_at(path: Path) -> submodules.Submodule | None:
        """The one that was not cloned there."""
        if projects.is_project(path):
            return None
        absent = (each for folder in path.parents for each in submodules.missing(folder))
        return next((each for each in absent if each.path == path), None)

    def _add_its_lists(self, root: Path, order: Order) -> None:
        """Only their sources. Their pins are for another day's Python, and would change yours."""
        for path in filter(os.path.isfile, (root / name for name in _USUAL_LISTS)):
            try:
                listed = lists.read(path, Listed())
                urls = [(line, False) for line in listed.named if pins.parsed(line).url]
                self._add_sources(
                    Listed([*listed.sources, *urls]), replace(order, is_optional=True)
                )
            except UsageError as error:
                message = f"it was left out: {error.findings[0].message}"
                self.notes.append(Finding.warning(Code.SETTING, str(path), message))
                continue
            if listed.named:
                message = f"its {len(listed.named)} named packages are not installed with this."
                fix = f"For those too, add: -r {shlex.quote(str(path))}"
                self.notes.append(Finding.note(Code.NOT_INSTALLED, str(path), message, fix))

    def _add_repository(self, root: Path, order: Order) -> None:
        found, before = _survey(root), len(self.orders)
        is_project = projects.is_project(root)
        for folder in dict.fromkeys([*[root] * is_project, *found.extensions]):
            extras = order.extras if folder == root else ()
            self._order(replace(order, target=str(folder), extras=extras))
        order = replace(order, extras=())
        if not is_project:
            self._add_its_lists(root.absolute(), order)
        # A project fetches those that it compiles itself.
        for each in submodules.missing(root.absolute()):
            if not any(each.path.is_relative_to(folder.absolute()) for folder in found.extensions):
                maybe = replace(order, target=each.requirement, editable=False, is_optional=True)
                self._order(replace(maybe, only_if_extension=True))
        self._note_the_rest(root, found)
        if len(self.orders) == before and not (
            is_project or found.extensions or found.just_in_time
        ):
            message = "expected a project, or a repository that holds an extension, found neither."
            fix = "Give a folder with a setup.py or a pyproject.toml. Examples are not searched."
            raise UsageError(Finding.error(Code.SETTING, order.target, message, fix))

    def _note_the_rest(self, root: Path, found: projects.Repository) -> None:
        def note(message: str, fix: str) -> None:
            self.notes.append(Finding.note(Code.NOT_INSTALLED, str(root), message, fix))

        if found.just_in_time:
            files = _names(path.relative_to(root) for path in found.just_in_time)
            fix = f"Start your program with: {commands.gridkit('env')} python PROGRAM"
            note(f"it compiles as it runs, in {files}.", fix)
        if found.others:
            note(
                f"these compile without torch: {_names(found.others)}.", "Name those that you need."
            )
        if not found.is_complete:
            note("it is too large to search in full.", "Name the folders of other extensions.")


def wanted(
    template: Order, targets: Sequence[str], editables: Sequence[str], files: Sequence[str]
) -> Wanted:
    """Raises UsageError, so that a mistake is told before anything compiles."""
    if not (targets or editables or files):
        message, fix = "expected something to install, found nothing.", "Try: gridkit install ."
        raise UsageError(Finding.error(Code.SETTING, "gridkit install", message, fix))
    found = Wanted(replace(template, editable=False))
    for file in files:
        found.add_list(Path(os.path.expanduser(file)))
    for target in targets:
        found.add(target, template.editable)
    for target in editables:
        found.add(target, editable=True)
    if not (found.orders or found.named or found.notes):
        found.notes.append(Finding.note(Code.NOT_INSTALLED, _names(files), "it lists nothing."))
    return found
