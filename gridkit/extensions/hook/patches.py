"""Changes torch's builder as soon as a project imports it."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from gridkit.extensions.hook import architectures, gpu_questions, standard
from gridkit.extensions.hook.request import Request
from gridkit.toolchain import arch


class _AfterImport:
    """An import hook that hands one module to a function, once the module has run."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self.name else None
        if spec is None or spec.loader is None:
            return None
        run = spec.loader.exec_module

        def run_and_act(module: ModuleType) -> None:
            run(module)
            self.action(module)

        spec.loader.exec_module = run_and_act  # type: ignore[method-assign]
        return spec


def _repair_flags(
    request: Request, builder: Any, flag_lists: list[list[str]], planned: str
) -> None:
    """`planned` is TORCH_CUDA_ARCH_LIST as it was before the project ran."""
    if not request.repair:
        return
    repairs = [standard.raise_to_torchs(flag_lists, Path(builder._TORCH_PATH))]
    if request.arch_list:
        repairs.append(architectures.follow_the_plan(flag_lists, request.arch_list, planned))
    for repair in filter(None, repairs):
        request.tell(repair)


def _own_flag_lists(extension: Any) -> list[list[str]]:
    """Copies, as extensions often share their lists, or have tuples."""
    flags = extension.extra_compile_args or []
    if isinstance(flags, dict):
        extension.extra_compile_args = {tool: list(words) for tool, words in flags.items()}
        return list(extension.extra_compile_args.values())
    extension.extra_compile_args = list(flags)
    return [extension.extra_compile_args]


def _add_overlay(extension: Any, overlay: str, torch_folder: str) -> None:
    """After the project's own headers, and before torch's, some of which it wraps."""
    folders = [str(folder) for folder in extension.include_dirs]
    torchs = (i for i, folder in enumerate(folders) if Path(folder).is_relative_to(torch_folder))
    folders.insert(next(torchs, len(folders)), overlay)
    extension.include_dirs = folders


def _patch_setuptools_route(request: Request, builder: Any, planned: str) -> None:
    original = builder.BuildExtension.build_extensions

    def build_extensions(command: Any) -> None:
        flag_lists = [flags for each in command.extensions for flags in _own_flag_lists(each)]
        _repair_flags(request, builder, flag_lists, planned)
        if request.overlay:
            for extension in command.extensions:
                _add_overlay(extension, request.overlay, builder._TORCH_PATH)
        if request.objects and builder.is_ninja_available():
            from gridkit.extensions.hook.side_by_side import SideBySide

            SideBySide(command, builder, Path(request.objects)).run(original)
        else:
            original(command)

    builder.BuildExtension.build_extensions = build_extensions


def _patch_just_in_time_route(request: Request, builder: Any, planned: str, name: str) -> None:
    original = getattr(builder, name)

    @functools.wraps(original)
    def load(*args: Any, **options: Any) -> Any:
        call = inspect.signature(original).bind(*args, **options)
        flags = {
            argument: list(call.arguments.get(argument) or [])
            for argument in ("extra_cflags", "extra_cuda_cflags")
        }
        _repair_flags(request, builder, list(flags.values()), planned)
        call.arguments.update(flags)
        return original(*call.args, **call.kwargs)

    setattr(builder, name, load)


def _stop_in_the_project(request: Request) -> None:
    """pip starts a build in the project's folder, wherever in the archive that lies."""
    assert request.find_project_in
    if Path.cwd().is_relative_to(Path(request.find_project_in).resolve()):
        request.project_note.write_bytes(os.getcwdb())
        print("gridkit: stopping here, to build from a private copy", flush=True)
        os._exit(1)


def install(request: Request) -> None:
    if request.find_project_in:
        _stop_in_the_project(request)
        return
    planned = os.environ.get(arch.VARIABLE, "")

    def patch_builder(builder: ModuleType) -> None:
        _patch_setuptools_route(request, builder, planned)
        for name in ("load", "load_inline"):
            _patch_just_in_time_route(request, builder, planned, name)

    sys.meta_path.insert(0, _AfterImport("torch.utils.cpp_extension", patch_builder))
    if request.repair and request.arch_list:
        answer = functools.partial(gpu_questions.answer_for_the_plan, request=request)
        sys.meta_path.insert(0, _AfterImport("torch", answer))
