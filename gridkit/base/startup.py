"""Makes each Python of this environment call a part of gridkit as it starts."""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path


def variables(name: str, request: Mapping[str, object], path: Iterable[str]) -> dict[str, str]:
    """`_startup/sitecustomize.py` knows whose `install` gets the request in the variable `name`."""
    here = Path(__file__).parent
    return {
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([str(here / "_startup"), *path])),
        name: json.dumps({"prefix": sys.prefix, "root": str(here.parents[1]), "request": request}),
    }
