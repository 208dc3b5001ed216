"""Changes torch's builder as soon as a project imports it."""

import functools
import inspect
import os
import sys
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

from gridkit.base.findings import FindingError
from gridkit.base.startup import AfterImport
from gridkit.base.verdict import verdict
from gridkit.extensions.hook import gpu_questions, reads, switches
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


def _patch_just_in_time_route(request: Request, builder: Any, planned: str) -> None:
    """Both `load` and `load_inline` end in this function, with their sources as files."""
    original = builder._jit_compile

    def compile_it(*args: Any, **options: Any) -> Any:
        # Here, because every Python under `gridkit env` imports this module as it starts.
        from gridkit.extensions.hook import just_in_time

        if hasattr(builder, "FileBaton"):
            builder.FileBaton = just_in_time.Baton
        given = inspect.signature(original).bind(*args, **options).arguments
        return just_in_time.Build(request, builder, planned, original, given).run()

    builder._jit_compile = compile_it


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
        reads.watch(request, request.sources)

    def patch_builder(builder: ModuleType) -> None:
        _patch_setuptools_route(request, builder, planned)
        _patch_just_in_time_route(request, builder, planned)

    sys.meta_path.insert(0, AfterImport("torch.utils.cpp_extension", patch_builder))
    if request.repair and request.arch_list:
        answer = functools.partial(gpu_questions.answer_for_the_plan, request=request)
        sys.meta_path.insert(0, AfterImport("torch", answer))
