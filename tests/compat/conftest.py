import importlib
import sys

import pytest

import gridkit.compat
from gridkit.compat import _settings
from gridkit.compat._imports import VERSION_OPTIONS
from gridkit.compat._libraries import LIBRARIES


@pytest.fixture
def library(monkeypatch):
    """Imports a module as a program would after install(), and takes it all back afterwards."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(_settings, "libraries", set())
    monkeypatch.setattr(_settings, "named", set())
    for name in (*VERSION_OPTIONS.values(), "duplicates"):
        monkeypatch.setattr(_settings, name, getattr(_settings, name))

    def load(name, **options):
        gridkit.compat.install(**options)
        return importlib.import_module(name)

    yield load
    answered = {name.split(".")[0] for each in LIBRARIES.values() for name in each.packages}
    for name in list(sys.modules):
        if name.split(".")[0] in answered:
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
