"""Compiles the files of all of a project's extensions in one run of ninja, and then links them.

torch builds one extension after the other, and without ninja one file after the other. Here it
still writes its ninja file for each extension, so the commands are its own.
"""

import functools
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from gridkit.extensions.hook.request import Note, Request


def _for_ninja(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class SideBySide:
    def __init__(self, command: Any, builder: Any, request: Request) -> None:
        """`command` is the project's BuildExtension, and `builder` is torch's cpp_extension."""
        assert request.objects
        self.command, self.builder, self.request = command, builder, request
        self.folder = Path(request.objects)
        self.wanted_ninja = command.use_ninja
        self.scripts: list[Path] = []
        self.links: list[Callable[[], object]] = []

    def run(self, build_extensions: Callable[[Any], None]) -> None:
        command = self.command
        command.use_ninja, command.force, command.parallel = True, True, None
        build_one = functools.partial(self._build_one, command.build_extension)
        with patch.object(command, "build_extension", build_one):
            build_extensions(command)
        self._catch_up()

    def _build_one(self, build_extension: Callable[[Any], None], extension: Any) -> None:
        # An override may expect its binary on return, and an optional extension may fail alone.
        is_overridden = type(self.command).build_extension is not build_ext.build_extension
        can_wait = not is_overridden and not extension.optional
        if not can_wait:
            self._catch_up()
        compiler = self.command.compiler
        link = compiler.link_shared_object

        def note_script(folder: str, *_: object, **__: object) -> None:
            self.scripts.append(Path(folder, "build.ninja"))
            if not can_wait:
                self._catch_up()

        def link_later(*args: object, **options: object) -> None:
            self.links.append(functools.partial(link, *args, **options))

        compile_sources = functools.partial(self._compile, compiler.compile, extension.name)
        with (
            patch.object(self.builder, "_run_ninja_build", note_script),
            patch.object(compiler, "compile", compile_sources),
            patch.object(compiler, "link_shared_object", link_later if can_wait else link),
        ):
            try:
                build_extension(extension)
            except Exception as error:  # setuptools hides that of an optional extension.
                self.request.note(Note.FAILED, str(error))
                raise

    def _compile(
        self, with_ninja: Callable[..., list[str]], name: str, sources: list[str], **options: Any
    ) -> list[str]:
        # Extensions may share a source. The depth keeps the objects of "../../a.cu" apart too.
        options["output_dir"] = str(self.folder / name / "up/up/up")
        options["include_dirs"] = list(map(self._findable, options.get("include_dirs") or []))
        # With ninja, torch would compile C as C++.
        in_c = [] if self.wanted_ninja else [path for path in sources if path.endswith(".c")]
        others = [path for path in sources if path not in in_c]
        objects = list(with_ninja(others, **options)) if others else []
        if in_c:
            flags = options.get("extra_postargs")
            options["extra_postargs"] = flags["cxx"] if isinstance(flags, dict) else flags
            self.request.note(Note.DOUBT, "it compiles C, whose headers are not noted")
            compiler = self.command.compiler
            objects += type(compiler).compile(compiler, in_c, **options)
        return objects

    def _findable(self, folder: str) -> str:
        """A relative folder may be meant from the project, or from where torch would run ninja."""
        from_torchs = os.path.normpath(os.path.join(self.command.build_temp, folder))
        return from_torchs if not os.path.isdir(folder) and os.path.isdir(from_torchs) else folder

    def _catch_up(self) -> None:
        scripts, links = self.scripts, self.links
        self.scripts, self.links = [], []
        if scripts:
            self._run_ninja(scripts)
        for link in links:
            link()

    def _run_ninja(self, scripts: list[Path]) -> None:
        lines = [f"builddir = {_for_ninja(self.folder)}"]
        lines += [f"subninja {_for_ninja(script)}" for script in scripts]
        (self.folder / "all.ninja").write_text("\n".join(lines) + "\n")
        ninja = ["ninja", "-f", str(self.folder / "all.ninja")]
        env = os.environ | {"NINJA_STATUS": "[%f/%t] "}
        pending = subprocess.run([*ninja, "-n"], env=env, stdout=subprocess.PIPE).stdout
        if count := sum(line.startswith(b"[") for line in pending.splitlines()):
            print(f"[0/{count}] compiling", flush=True)
        # It goes on after a failure, so that one attempt shows all that needs a repair.
        options = ["-v", "-k", "0", "-j", os.environ["MAX_JOBS"]]
        if subprocess.run([*ninja, *options], env=env).returncode != 0:
            raise CompileError("some files did not compile")
        listed = subprocess.run([*ninja, "-t", "deps"], stdout=subprocess.PIPE).stdout.splitlines()
        read = {os.path.abspath(os.fsdecode(line.strip())) for line in listed if line[:1] == b" "}
        self.request.note(Note.INPUT, *read)
