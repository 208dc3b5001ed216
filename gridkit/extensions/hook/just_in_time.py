"""Gives `load` and `load_inline` the repairs that edit sources, on copies in the cache."""

import contextlib
import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from gridkit.base import cache, lock
from gridkit.extensions.hook.compiling import Unit, prepared
from gridkit.extensions.hook.request import Request
from gridkit.extensions.install.repair import Repair
from gridkit.extensions.repairs import libraries
from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.lookup import units
from gridkit.extensions.repairs.repairing import SourceRepairs

_DONE = "repairs.txt"


class Baton:
    """For torch's own before 2.14, whose file stops every build once its maker is killed."""

    def __init__(self, path: str, *_: object, **__: object) -> None:
        self._path, self._held = Path(path), contextlib.ExitStack()

    def try_acquire(self) -> bool:
        """It waits for its turn, in which ninja finds the work done."""
        self._held.enter_context(lock.held(self._path, on_wait=lambda: None))
        return True

    def release(self) -> None:
        self._held.close()


def _as_list(given: Any) -> list[str]:
    return [str(given)] if isinstance(given, str | Path) else list(map(str, given or []))


class _Copy:
    """The files that a build reads, below one folder at their whole paths."""

    def __init__(self, unit: Unit, request: Request, torch_folder: Path) -> None:
        read = units.read(unit.sources, unit.include_dirs, unit.flags.values(), torch_folder)
        overlay = request.overlay or os.devnull
        paths = {source.path for files in read for source in files}
        self.files = sorted(path for path in paths if not path.is_relative_to(overlay))
        contents = [(path, path.read_bytes()) for path in self.files]
        described = repr([contents, unit.flags, torch_folder, request.cuda_homes, request.overlay])
        self.folder = cache.folder() / "jit" / hashlib.sha256(described.encode()).hexdigest()[:16]
        self.sources, self.overlay = self.folder / "sources", self.folder / "overlay"

    def of(self, path: str | Path) -> Path:
        return self.sources / os.path.abspath(path).lstrip(os.sep)

    def make(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.overlay.mkdir(parents=True)
        self.sources.mkdir()
        for path in self.files:
            self.of(path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, self.of(path))

    def in_place_of(self, unit: Unit) -> Unit:
        """The originals' folders come last, for what only a macro includes."""
        sources = [str(self.of(p)) if self.of(p).exists() else p for p in unit.sources]
        originals = [*unit.include_dirs, *map(os.path.dirname, map(os.path.abspath, unit.sources))]
        folders = [*map(self.of, unit.include_dirs), self.overlay, *originals]
        flags = {tool: list(map(self._flag, words)) for tool, words in unit.flags.items()}
        return Unit(unit.name, sources, list(dict.fromkeys(map(str, folders))), flags)

    def _flag(self, word: str) -> str:
        is_copied = word.startswith("-I") and word[2:] and self.of(word[2:]).is_dir()
        return f"-I{self.of(word[2:])}" if is_copied else word


class Build:
    """One call of torch's `_jit_compile`, whose arguments are `given`."""

    def __init__(
        self,
        request: Request,
        builder: Any,
        planned: str,
        compile_it: Callable[..., Any],
        given: dict[str, Any],
    ) -> None:
        self._request, self._builder, self._planned = request, builder, planned
        self._compile_it, self._given = compile_it, given
        self._torch_folder = Path(builder._TORCH_PATH)
        flags = {"cxx": given["extra_cflags"], "nvcc": given["extra_cuda_cflags"]}
        self._unit = Unit(
            given["name"],
            _as_list(given["sources"]),
            _as_list(given["extra_include_paths"]),
            {tool: _as_list(words) for tool, words in flags.items()},
        )

    def _attempt(self, unit: Unit, **changes: Any) -> Any:
        unit = Unit(
            unit.name, unit.sources, unit.include_dirs, {k: [*v] for k, v in unit.flags.items()}
        )
        versions = self._builder.JIT_EXTENSION_VERSIONER.entries
        before = dict(versions)
        try:
            with prepared(self._request, [unit], self._torch_folder, self._planned):
                changes |= {"sources": unit.sources, "extra_include_paths": unit.include_dirs}
                changes |= {
                    "extra_cflags": unit.flags["cxx"],
                    "extra_cuda_cflags": unit.flags["nvcc"],
                }
                return self._compile_it(**self._given | changes)
        except BaseException:
            # Or torch would give the next attempt another name, which the source may spell out.
            versions.clear()
            versions.update(before)
            raise

    def _with_repairs(self, copy: _Copy) -> Any:
        copy.make()
        installed = Installed(self._torch_folder, self._request.cuda_homes)
        mender = SourceRepairs(copy.sources, copy.overlay, installed)
        repairs: list[Repair] = mender.before_compiling()
        while True:
            needs_copy = any(each.edited or each.name == libraries.NAME for each in repairs)
            try:
                # With `verbose`, the compiler's words would not be in the error.
                unit = copy.in_place_of(self._unit) if needs_copy else self._unit
                result = self._attempt(unit, verbose=False)
                break
            except RuntimeError as error:
                log = str(error)
                for path in [] if needs_copy else copy.files:
                    log = log.replace(str(path), str(copy.of(path)))
                if not (more := mender.after_failure(log)):
                    raise
                repairs += more
        for repair in repairs if needs_copy else ():
            self._request.tell(repair)
        if not needs_copy:
            shutil.rmtree(copy.sources)
        (copy.folder / _DONE).write_text("".join(f"{repair.name}\n" for repair in repairs))
        return result

    def run(self) -> Any:
        if not self._request.repair or self._request.sources:  # An install has a copy already.
            result = self._attempt(self._unit)
        else:
            copy = _Copy(self._unit, self._request, self._torch_folder)
            with lock.held(copy.folder, on_wait=lambda: None):
                if not (copy.folder / _DONE).exists():
                    result = self._with_repairs(copy)
                elif copy.sources.exists():
                    result = self._attempt(copy.in_place_of(self._unit))
                else:
                    result = self._attempt(self._unit)
        # Before pybind11 3, loading a module also made it importable by its name.
        if isinstance(result, ModuleType):
            sys.modules.setdefault(self._unit.name, result)
        return result
