"""Where an installed extension came from. The record lies in its dist-info, and leaves with it."""

import json
from dataclasses import asdict, dataclass, field

FILE = "gridkit-origin.json"
_SCHEMA = 1
_OPTIONAL = (
    "allow_partial",
    "switches",
    "withheld",
    "fingerprint",
    "other_inputs",
    "editable",
    "binaries",
    "generated",
)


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
    # A record may lack those from here on.
    allow_partial: bool = False
    switches: dict[str, str] = field(default_factory=dict)  # Variables that the build read.
    withheld: tuple[str, ...] = ()  # Variables and pip's options whose values were left out.
    fingerprint: str = ""  # Of the sources.
    other_inputs: dict[str, str] = field(default_factory=dict)  # Those of files such as ../a.h.
    editable: bool = False
    binaries: tuple[str, ...] = ()  # Those that it has put into the checkout.
    generated: dict[str, str] = field(default_factory=dict)  # The other files, with their digests.

    def dumps(self) -> str:
        return json.dumps({"schema": _SCHEMA, **asdict(self)}, indent=2) + "\n"

    @staticmethod
    def loads(text: str) -> "Origin":
        """Raises ValueError for what is no record, or one of another schema."""
        stored = json.loads(text)
        schema = stored.get("schema") if isinstance(stored, dict) else None
        if schema != _SCHEMA:
            raise ValueError(f"expected schema {_SCHEMA}, found {schema}")
        values = asdict(Origin(""))
        for name, default in values.items():
            value = stored.get(name, default if name in _OPTIONAL else None)
            value = tuple(value) if isinstance(value, list) else value
            items = value.values() if isinstance(value, dict) else value
            is_of_words = not isinstance(value, tuple | dict) or set(map(type, items)) <= {str}
            if not (isinstance(value, type(default)) and is_of_words):
                raise ValueError(f"its {name} is {value!r}")
            values[name] = value
        return Origin(**values)
