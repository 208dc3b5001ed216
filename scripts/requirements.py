"""Prints what building, running and testing gridkit needs, one requirement a line."""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
project = settings["project"]
lists = (
    settings["build-system"]["requires"],
    project["dependencies"],
    project["optional-dependencies"]["test"],
)
print(*dict.fromkeys(line for lines in lists for line in lines), sep="\n")
