"""The other libraries' names and arguments, and what to say of those that are not supported."""

from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from gridkit.compat._libraries import LIBRARIES


def by_name(*members: Any) -> dict[str, object]:
    return {member.__name__: member for member in members}


def _manual(library: str) -> str:
    page = {"grnet": "migration", "MinkowskiEngine": "minkowski"}.get(library, library)
    return f"docs/{page}.md"


def advice(library: str, name: str) -> str:
    provider = LIBRARIES[library].load()
    instead = provider.GENERAL_ADVICE
    for part, alternative in provider.ALTERNATIVES.items():
        if part in name:
            instead = f"Use {alternative}"
            break
    refusal = f"{name} is not supported by gridkit.compat."
    return f"{refusal}\n{instead}.\n{_manual(library)} lists what is supported."


class Explains:
    """A base whose missing attributes say that they are not supported."""

    _LIBRARY: ClassVar[str]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(advice(self._LIBRARY, f"{type(self).__name__}.{name}"))


def refuse(where: str, what: str, instead: str) -> NoReturn:
    raise NotImplementedError(f"{where}: {what} is not supported by gridkit.compat.\n{instead}")


def renamed(where: str, given: dict[str, Any], **spellings: Any) -> list[Any]:
    """For each older keyword, its value if it was given, else the current argument's."""
    values = [given.pop(older, current) for older, current in spellings.items()]
    if given:
        raise TypeError(
            f"{where}: the argument {next(iter(given))} is not supported by gridkit.compat.\n"
            "Leave it out. docs/migration.md leads to what is supported."
        )
    return values
