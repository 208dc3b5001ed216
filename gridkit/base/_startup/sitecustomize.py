"""Python imports this at start-up, once `gridkit.base.startup` has put it on PYTHONPATH."""

import importlib.util
import json
import os
import sys
from importlib.machinery import PathFinder


def _start(variable: str, module: str) -> None:
    message = json.loads(os.environ.get(variable, "{}"))
    if message.get("prefix") != sys.prefix:  # Another environment has other libraries.
        return
    sys.path.insert(0, message["root"])
    try:
        install = importlib.import_module(module).install
    finally:
        sys.path.remove(message["root"])
    install(**message["request"])


def _make_way_for_the_next() -> None:
    """The user or the system may have a sitecustomize too, further along the path."""
    position = sys.path.index(os.path.dirname(__file__))
    del sys.path[position]
    # That of another gridkit would start everything twice.
    later = [each for each in sys.path[position:] if not each.endswith("gridkit/base/_startup")]
    if (spec := PathFinder.find_spec("sitecustomize", later)) and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_start("_GRIDKIT_COMPAT", "gridkit.compat")
_start("_GRIDKIT_HOOK", "gridkit.extensions.hook.patches")
_start("_GRIDKIT_CHECK", "gridkit.check.watch.start")
_make_way_for_the_next()
