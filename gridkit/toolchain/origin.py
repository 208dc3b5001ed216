"""Where an installed extension came from. The record lies in its dist-info, and leaves with it."""

import json
from dataclasses import asdict, dataclass, fields

FILE = "gridkit-origin.json"
_SCHEMA = 1


@dataclass(frozen=True)
class Origin:
    source: str  # What `gridkit install` takes, from any folder.
    pip_arguments: tuple[str, ...] = ()
    repair: bool = True
    check_packages: bool = True
    redacted: bool = False  # Whether a password or a token was left out of the above.
    torch: str = ""
    cuda: str = ""  # torch's. Empty for a CPU build, as is the list.
    arch_list: str = ""

    def dumps(self) -> str:
        return json.dumps({"schema": _SCHEMA, **asdict(self)}, indent=2) + "\n"

    @staticmethod
    def loads(text: str) -> "Origin":
        """Raises ValueError for what is no record, or one of another schema."""
        stored = json.loads(text)
        schema = stored.get("schema") if isinstance(stored, dict) else None
        if schema != _SCHEMA:
            raise ValueError(f"expected schema {_SCHEMA}, found {schema}")
        words = stored.get("pip_arguments")
        if isinstance(words, list) and all(isinstance(word, str) for word in words):
            stored["pip_arguments"] = tuple(words)
        values = {field.name: stored.get(field.name) for field in fields(Origin)}
        for name, example in asdict(Origin("")).items():
            if not isinstance(values[name], type(example)):
                raise ValueError(f"its {name} is {values[name]!r}")
        return Origin(**values)
