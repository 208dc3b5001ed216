"""The variables under which a project's CMake follows the plan, however it is started."""

import os
from collections.abc import Mapping
from pathlib import Path

from gridkit.extensions.hook import standard
from gridkit.extensions.plan import Setup


def _in_front(env: Mapping[str, str], name: str, *folders: object) -> str:
    return os.pathsep.join(filter(None, [*map(str, folders), env.get(name)]))


def variables(setup: Setup, env: Mapping[str, str], overlay: Path, repair: bool) -> dict[str, str]:
    """`env` holds those for torch's builder."""
    torch, toolkit = setup.python.torch_folder, setup.toolkit
    assert torch
    packages = [torch / "share/cmake", *setup.python.sites]  # pybind11 lies in one of those.
    settings = {
        "CMAKE_PREFIX_PATH": _in_front(env, "CMAKE_PREFIX_PATH", *packages),
        "CMAKE_BUILD_PARALLEL_LEVEL": env.get("CMAKE_BUILD_PARALLEL_LEVEL", str(setup.jobs)),
        "CMAKE_TOOLCHAIN_FILE": str(Path(__file__).with_name("plan.cmake")),
        "_GRIDKIT_OWN_TOOLCHAIN": env.get("CMAKE_TOOLCHAIN_FILE", ""),
    }
    if repair:
        settings |= {
            "_GRIDKIT_STANDARD": str(standard.year_of_torch(torch) % 100),
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses files for older ones.
            "CPATH": _in_front(env, "CPATH", overlay),
        }
    if toolkit and toolkit.host:
        numbers = (str(target.arch.base).replace(".", "") for target in setup.targets)
        settings |= {
            "CUDACXX": toolkit.nvcc,
            "CUDAHOSTCXX": toolkit.host.executable,
            "CUDAARCHS": ";".join(f"{number}-real" for number in dict.fromkeys(numbers)),
            **dict.fromkeys(("CUDA_PATH", "CUDA_BIN_PATH", "CUDAToolkit_ROOT"), toolkit.home),
            # A small toolkit lacks libraries that torch's CMake files ask for, and torch has.
            "CMAKE_LIBRARY_PATH": _in_front(env, "CMAKE_LIBRARY_PATH", env["LIBRARY_PATH"]),
            "CMAKE_INCLUDE_PATH": _in_front(env, "CMAKE_INCLUDE_PATH", env["CPATH"]),
            "_GRIDKIT_LIBRARIES": env["LIBRARY_PATH"],
        }
    return settings
