"""Python imports this at start-up, once python -m gridkit.compat has put it on PYTHONPATH."""

import importlib.machinery
import importlib.util
import json
import os
import sys


def _run_the_hidden_one() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    rest = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _install() -> None:
    request = json.loads(os.environ.get("_GRIDKIT_COMPAT", "{}"))
    if request.get("prefix") != sys.prefix:  # Another environment keeps its own libraries.
        return
    sys.path.insert(0, request["root"])
    try:
        from gridkit.compat import install
    finally:
        sys.path.remove(request["root"])
    install(**request["options"])


_install()
_run_the_hidden_one()
