"""Changes torch's builder as soon as a project imports it."""

import functools
import inspect
import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

from gridkit.base.findings import FindingError
from gridkit.base.startup import AfterImport
from gridkit.base.verdict import verdict
from gridkit.extensions.hook import gpu_questions, switches
from gridkit.extensions.hook.compiling import Unit, prepared
from gridkit.extensions.hook.request import Note, Request
from gridkit.system.machine import arch


def _unit_of(extension: Any) -> Unit:
    """With copies of its flags, as extensions often share their lists, or have tuples."""
    given = extension.extra_compile_args or []
    by_tool = given if isinstance(given, dict) else {"cxx": given, "nvcc": given}
    flags = {tool: list(by_tool.get(tool, [])) for tool in ("cxx", "nvcc", *by_tool)}
    folders = list(map(str, extension.include_dirs))
    return Unit(extension.name, list(map(str, extension.sources)), folders, flags)


def _give_back_flags(extension: Any, unit: Unit) -> None:
    """A plain list stays one where it can, as a project's own builder may append to it."""
    can_stay = not unit.has_cuda or unit.flags["cxx"] == unit.flags["nvcc"]
    is_plain = can_stay and not isinstance(extension.extra_compile_args, dict)
    extension.extra_compile_args = unit.flags["cxx"] if is_plain else unit.flags


def _add_overlay(extension: Any, overlay: str, torch_folder: str) -> None:
    """After the project's own headers, and before torch's, some of which it wraps."""
    folders = [str(folder) for folder in extension.include_dirs]
    torchs = (i for i, folder in enumerate(folders) if Path(folder).is_relative_to(torch_folder))
    folders.insert(next(torchs, len(folders)), overlay)
    extension.include_dirs = folders


def _patch_setuptools_route(request: Request, builder: Any, planned: str) -> None:
    original = builder.BuildExtension.build_extensions

    def build(command: Any) -> None:
        units = list(map(_unit_of, command.extensions))
        with prepared(request, units, Path(builder._TORCH_PATH), planned):
            for extension, unit in zip(command.extensions, units, strict=True):
                _give_back_flags(extension, unit)
                if request.overlay:
                    _add_overlay(extension, request.overlay, builder._TORCH_PATH)
            if request.objects and builder.is_ninja_available():
                from gridkit.extensions.hook.side_by_side import SideBySide

                SideBySide(command, builder, request).run(original)
            else:
                original(command)

    def build_extensions(command: Any) -> None:
        try:
            build(command)
        except FindingError as error:
            request.note(Note.REFUSAL, *map(asdict, error.findings))
            raise verdict("the extension cannot be built safely", error) from None
        except Exception as error:
            request.note(Note.FAILED, str(error))
            raise

    builder.BuildExtension.build_extensions = build_extensions


def _as_list(given: Any) -> list[str]:
    return [str(given)] if isinstance(given, str | Path) else list(map(str, given or []))


def _files_of(arguments: Mapping[str, Any], scratch: str) -> list[str]:
    """`load` is given the names of files, and `load_inline` their texts."""
    files = _as_list(arguments.get("sources"))
    for argument, name in (("cpp_sources", "main.cpp"), ("cuda_sources", "cuda.cu")):
        if texts := _as_list(arguments.get(argument)):
            Path(scratch, name).write_text("\n".join(texts), errors="replace")
            files.append(os.path.join(scratch, name))
    return files


def _patch_just_in_time_route(request: Request, builder: Any, planned: str, name: str) -> None:
    original = getattr(builder, name)

    @functools.wraps(original)
    def load(*args: Any, **options: Any) -> Any:
        call = inspect.signature(original).bind(*args, **options)
        given = call.arguments
        cxx, nvcc = _as_list(given.get("extra_cflags")), _as_list(given.get("extra_cuda_cflags"))
        given.update(extra_cflags=cxx, extra_cuda_cflags=nvcc)
        with tempfile.TemporaryDirectory(prefix="gridkit-") as scratch:
            files, folders = _files_of(given, scratch), _as_list(given.get("extra_include_paths"))
            unit = Unit(given["name"], files, folders, {"cxx": cxx, "nvcc": nvcc})
            with prepared(request, [unit], Path(builder._TORCH_PATH), planned):
                return original(*call.args, **call.kwargs)

    setattr(builder, name, load)


def _stop_in_the_project(request: Request) -> None:
    """pip starts a build in the project's folder, wherever in the archive that lies."""
    assert request.find_project_in
    if Path.cwd().is_relative_to(Path(request.find_project_in).resolve()):
        request.project_note.write_bytes(os.getcwdb())
        print("gridkit: stopping here, to build from a private copy", flush=True)
        os._exit(1)


def install(**fields: Any) -> None:
    request = Request(**fields)
    if request.find_project_in:
        _stop_in_the_project(request)
        return
    planned = os.environ.get(arch.VARIABLE, "")
    if request.sources:
        switches.watch(request, request.sources)

    def patch_builder(builder: ModuleType) -> None:
        _patch_setuptools_route(request, builder, planned)
        for name in ("load", "load_inline"):
            _patch_just_in_time_route(request, builder, planned, name)

    sys.meta_path.insert(0, AfterImport("torch.utils.cpp_extension", patch_builder))
    if request.repair and request.arch_list:
        answer = functools.partial(gpu_questions.answer_for_the_plan, request=request)
        sys.meta_path.insert(0, AfterImport("torch", answer))
