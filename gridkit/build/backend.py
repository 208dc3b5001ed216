"""The PEP 517 backend: setuptools, plus nvcc from PyPI where no installed toolkit fits."""

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from gridkit.build.plan import make_plan
from gridkit.errors import FindingError
from gridkit.toolchain.facts import observe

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
        requirement = make_plan(observe()).requirement
    except FindingError:
        return []  # The build reports it. Reading the metadata must work on any machine.
    return [requirement] if requirement else []


get_requires_for_build_editable = get_requires_for_build_wheel
