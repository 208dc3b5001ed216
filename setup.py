"""Hands the native build to gridkit.build. The metadata is in pyproject.toml."""

from setuptools import Extension, setup

from gridkit.build.commands import BuildNative, FreshBuild

setup(
    # The entry only marks the wheel as platform-specific. BuildNative decides what it holds.
    ext_modules=[Extension("_gridkit_native.portable", sources=[])],
    cmdclass={"build": FreshBuild, "build_ext": BuildNative},
)
