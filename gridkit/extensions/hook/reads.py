"""Notes what a project's build reads from outside its copy, on which a kept wheel depends."""

import os
import re
import sys
from typing import Any

from gridkit.extensions.hook.request import Note, Request

# What these read, and what a download holds, cannot be seen from here.
_OTHER_BUILDERS = re.compile(r"(^|[\s/;&|])(cmake|make|meson|bazel|cargo|curl|wget|bash|sh)(\s|$)")


def watch(request: Request, sources: str) -> None:
    seen: set[str] = set()

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir"):
            if isinstance(arguments[0], str | bytes | os.PathLike):
                path = os.path.abspath(os.fsdecode(arguments[0]))
                if path.startswith(sources) and path not in seen:
                    seen.add(path)
                    request.note(Note.OPENED, path)
        elif event == "urllib.Request":
            request.note(Note.DOUBT, "it downloads")
        elif event in ("os.system", "subprocess.Popen"):
            words = arguments[event != "os.system"]
            words = [words] if isinstance(words, str | bytes | os.PathLike) else words
            text = " ".join(map(os.fsdecode, words)).removeprefix("/bin/sh -c")
            if found := _OTHER_BUILDERS.search(text):
                request.note(Note.DOUBT, f"it runs {found[2]}")

    sys.addaudithook(hear)
