"""The PEP 517 backend: setuptools, plus nvcc from PyPI where that is the toolkit to fetch."""

from dataclasses import replace

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from gridkit.base.findings import FindingError
from gridkit.system.machine import releases
from gridkit.toolchain import choice
from gridkit.toolchain.facts import observe
from gridkit.toolchain.parts import Cuda, Source

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    try:
        # The front end installs these, though pip itself is not in the build's environment.
        facts = replace(observe(), has_pip=True)
        needs = choice.needs(facts)
    except FindingError:
        return []  # The build reports it. Reading the metadata must work on any machine.
    return [
        releases.pypi_requirement(part.version)
        for part, _ in needs
        if isinstance(part, Cuda) and part.source == Source.PYPI and part not in facts.cached
    ]


get_requires_for_build_editable = get_requires_for_build_wheel
