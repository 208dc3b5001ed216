"""Python imports this at start-up, under `gridkit install` and after `gridkit env`."""

import importlib.util
import json
import os
import sys
from importlib.machinery import PathFinder


def _start_the_hook() -> None:
    message = json.loads(os.environ.get("_GRIDKIT_HOOK", "{}"))
    if message.get("prefix") != sys.prefix:  # Another environment has another torch.
        return
    sys.path.insert(0, message["root"])
    try:
        from gridkit.extensions.hook import patches, request
    finally:
        sys.path.remove(message["root"])
    patches.install(request.Request.from_json(message["request"]))


def _make_way_for_the_next() -> None:
    """The user or the system may have a sitecustomize too, further along the path."""
    position = sys.path.index(os.path.dirname(__file__))
    del sys.path[position]
    if (spec := PathFinder.find_spec("sitecustomize", sys.path[position:])) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_start_the_hook()
_make_way_for_the_next()
