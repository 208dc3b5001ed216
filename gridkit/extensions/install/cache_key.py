"""All that decides what a build makes.

The key holds what is known beforehand. What only the build shows, such as the variables and the
headers that it read, is kept as facts beside the wheel, and observed again before each use.
"""

import functools
import hashlib
import importlib.metadata
import os
import platform
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from gridkit.extensions.install import submodules
from gridkit.extensions.install.order import Order
from gridkit.extensions.install.pip import for_wheel
from gridkit.extensions.plan import Setup
from gridkit.system.binary import elf

_OF_THE_TOOLS = re.compile(
    r"(C|CPP|CXX|LD|NVCC_(PRE|AP)PEND_)FLAGS|CPATH|C(PLUS)?_INCLUDE_PATH|LIBRARY_PATH|LDSHARED"
    r"|SETUPTOOLS_\w+|SOURCE_DATE_EPOCH|PYTORCH_NVCC|DIST_EXTRA_CONFIG|PIP_CONFIG_SETTINGS"
)
# They say where things are or how fast to go. What they lead to is in the key.
_OF_NO_EFFECT = re.compile(
    r"PATH|HOME|TMPDIR|PWD|CC|CXX|VIRTUAL_ENV|CONDA_PREFIX|CUDA_(HOME|PATH|VISIBLE_DEVICES)"
    r"|PYTHON\w*|LD_LIBRARY_PATH|_GRIDKIT\w*|\w*(JOBS|THREADS|PARALLEL_LEVEL)"
)
_HEADER = re.compile(r"\w+|.*\.(h|hh|hpp|hxx|cuh|inl|inc)")
_ONLY_PACK = {"setuptools", "wheel", "packaging", "torch", "pkg_resources", "distutils", "ninja"}


def digest(value: object) -> str:
    data = value if isinstance(value, bytes) else ascii(value).encode()
    return hashlib.sha256(data).hexdigest()[:32]


def _of_path(path: Path) -> str:
    try:
        if path.is_dir():
            return digest(sorted(set(os.listdir(path)) - {"__pycache__"}))
        return digest(path.read_bytes() if path.is_file() else path.stat().st_mode)
    except OSError:
        return "absent"


def _of_tree(root: Path) -> Iterator[tuple[str, str]]:
    """What lies behind a link counts only if the build reads it."""
    for place, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if name not in (".git", "__pycache__"))
        for path in (Path(place, name) for name in sorted([*names, *folders]) if name != ".git"):
            is_read = path.is_file() and not path.is_symlink()
            mode = "executable" if is_read and os.access(path, os.X_OK) else ""
            yield str(path.relative_to(root)), _of_path(path) + mode if is_read else ""


@functools.cache
def _of_the_repairs() -> str:
    return digest(list(_of_tree(Path(__file__).parents[1])))


def _of_the_machine(setup: Setup) -> list[object]:
    toolkit, folder = setup.toolkit, setup.python.torch_folder
    compilers = [setup.facts.compiler, toolkit and toolkit.host]
    return [
        folder and _of_path(folder / "version.py"),
        sys.version,
        sysconfig.get_config_var("EXT_SUFFIX"),
        platform.libc_ver(),
        _of_path(Path("/etc/os-release")),
        [each and (str(each), each.command) for each in compilers],
        toolkit and (toolkit.version, _of_path(Path(toolkit.nvcc))),
        setup.targets,
        sorted({gpu.capability for gpu in setup.facts.machine.gpus}),
    ]


def key(
    project: Path, copy: Path, order: Order, setup: Setup, env: Mapping[str, str], fetched: object
) -> str:
    """`copy` has had no repair yet. `fetched` tells which submodules it was given."""
    of_tools = sorted(item for item in env.items() if _OF_THE_TOOLS.fullmatch(item[0]))
    arguments = [word for word in for_wheel(order.pip_arguments) if word != "--no-deps"]
    # A version often comes from git.
    described = submodules.git(project, "describe", "--always", "--tags", "--long", "--abbrev=40")
    branch = submodules.git(project, "rev-parse", "--abbrev-ref", "HEAD")
    sources = [list(_of_tree(copy)), described.ok and described.output + branch.output, fetched]
    settings = [order.repair, arguments, of_tools]
    return digest([sources, settings, _of_the_machine(setup), _of_the_repairs()])[:16]


@dataclass(frozen=True)
class Observer:
    """A fact is named by its kind and its subject, as in "variable WITH_EXTRA"."""

    project: Path
    setup: Setup
    env: Mapping[str, str]

    def observe(self, fact: str) -> str:
        kind, _, name = fact.partition(" ")
        if kind == "variable":  # By its digest, as it may be a secret.
            return digest(self.env.get(name))
        if kind == "variables":
            return digest(sorted(item for item in self.env.items() if item[0].startswith(name)))
        if kind == "file":
            return _of_path(Path(os.path.normpath(self.project / name)))
        if kind == "headers":  # A new one may be found in the place of one that was read.
            walked = os.walk(os.path.normpath(self.project / name))
            return digest(
                sorted(n for _, _, names in walked for n in names if _HEADER.fullmatch(n))
            )
        if kind == "installed":
            paths = (site / name for site in self.setup.python.sites)
            return _of_path(next(filter(os.path.exists, paths), Path(os.devnull, name)))
        if kind == "module":
            owners = importlib.metadata.packages_distributions().get(name, [])
            return digest([(owner, importlib.metadata.version(owner)) for owner in owners])
        if kind == "processor":
            described = Path("/proc/cpuinfo").read_text()
            return digest(re.findall(r"(?m)^(?:flags|Features).*", described)[:1])
        return digest(sys.prefix)

    def _of_file(self, path: Path, copy: Path, root: Path) -> str | None:
        """`root` holds the copy, and links to its surroundings."""
        if path.is_relative_to(root):
            is_in_the_key = path.resolve().is_relative_to(copy)
            return None if is_in_the_key else f"file {os.path.relpath(path, copy)}"
        covered = [self.setup.python.torch_folder, sysconfig.get_path("include"), root.parent]
        covered += [site / "nvidia" for site in self.setup.python.sites]
        if any(folder and path.is_relative_to(folder) for folder in covered):
            return None
        site = next(filter(path.is_relative_to, self.setup.python.sites), None)
        return f"installed {path.relative_to(site)}" if site else f"file {path}"

    def facts(
        self, script: str, asked_for: Iterable[str], read: Iterable[str], copy: Path, root: Path
    ) -> list[str]:
        names = {*asked_for, *re.findall(r"""["']([A-Z][A-Z\d_]+)["']""", script)}
        found = [f"variable {name}" for name in names if not _OF_NO_EFFECT.fullmatch(name)]
        found += (
            f"variables {start}" for start in re.findall(r"""["']([A-Z][A-Z\d]*_)["'{%]""", script)
        )
        imported = set(re.findall(r"(?m)^\s*(?:from|import) +(\w+)", script))
        found += (f"module {name}" for name in imported - _ONLY_PACK - sys.stdlib_module_names)
        found += filter(None, (self._of_file(Path(path), copy, root) for path in set(read)))
        flags = (value for name, value in self.env.items() if _OF_THE_TOOLS.fullmatch(name))
        if re.search(r"=native|cpuinfo", " ".join([script, *flags])):
            found.append("processor")
        if any(fact.startswith(f"file {sys.prefix}/") for fact in found):
            found.append("environment")  # Another has its own file there.
        return sorted(set(found))

    def of_search_path(self, folders: Iterable[str], copy: Path, root: Path) -> list[str]:
        facts = (self._of_file(Path(folder), copy, root) or "" for folder in set(folders))
        return [f"headers {fact[5:]}" for fact in facts if fact.startswith("file ")]


def names_this_environment(unpacked: Path) -> bool:
    """In a run path or in Python, so that it would load this environment's files in another."""
    for path in filter(Path.is_file, unpacked.rglob("*")):
        if path.suffix == ".so":
            with elf.opened(path) as binary:
                linkage = binary.linkage()
            if any(sys.prefix in folder for folder in (*linkage.rpath, *linkage.runpath)):
                return True
        elif path.suffix == ".py" and os.fsencode(sys.prefix + os.sep) in path.read_bytes():
            return True
    return False
