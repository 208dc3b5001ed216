"""A kept call with its arguments, and the file that holds both."""

import pickle
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.check.call import Call
from gridkit.testing._parcel import Parcel

_FORMAT = 1


@dataclass(frozen=True)
class Case:
    call: Call
    parcel: Parcel  # Of the function, its arguments and its keyword arguments.

    def save(self, path: Path) -> None:
        torch.save(
            {"format": _FORMAT, "call": asdict(self.call), "parcel": vars(self.parcel)}, path
        )

    @staticmethod
    def load(path: Path) -> "Case":
        try:
            saved = torch.load(path, weights_only=True)
            if saved["format"] == _FORMAT:
                return Case(Call.from_json(saved["call"]), Parcel(**saved["parcel"]))
            found, fix = f"format {saved['format']}", "Upgrade gridkit."
        except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, TypeError):
            found, fix = "another file, or a damaged one", "Check the program again."
        message = f"expected a case of format {_FORMAT} from `gridkit check`, found {found}."
        raise UsageError(Finding.error(Code.UNREADABLE, str(path), message, fix))
