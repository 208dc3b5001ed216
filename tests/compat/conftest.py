import importlib
import sys

import pytest

import gridkit.compat
from gridkit.compat import _settings


@pytest.fixture
def library(monkeypatch):
    """Imports a module as a program would after install(), and takes it all back afterwards."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for name, value in {"libraries": set(), "minkowski_version": "0.5", "duplicates": None}.items():
        monkeypatch.setattr(_settings, name, value)

    def load(name, **options):
        gridkit.compat.install(**options)
        return importlib.import_module(name)

    yield load
    for name in list(sys.modules):
        if name.split(".")[0] in ("spconv", "MinkowskiEngine", "extensions"):
            del sys.modules[name]


@pytest.fixture
def spconv(library):
    return library("spconv.pytorch")


@pytest.fixture
def me(library):
    return library("MinkowskiEngine")


@pytest.fixture
def me04(library):
    return library("MinkowskiEngine", minkowski_version="0.4")
