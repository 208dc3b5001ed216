"""Notes which environment variables a project asks for, so that a rebuild can set them again."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from gridkit.extensions.hook.gpu_questions import file_of
from gridkit.extensions.hook.request import Note, Request


def watch(request: Request, sources: str) -> None:
    """Not every read is of a switch, as a copy of the whole environment reads them all."""

    def watched(read: Callable[..., Any], note: Note) -> Callable[..., Any]:
        @functools.wraps(read)
        def ask(environment: object, key: object, *args: object, **options: object) -> Any:
            asker = sys._getframe(1)
            if asker.f_code is os.getenv.__code__:
                asker = asker.f_back or asker
            if isinstance(key, str) and file_of(asker).is_relative_to(sources):
                request.note(note, key)
            return read(environment, key, *args, **options)

        return ask

    kind = type(os.environ)
    notes = {"get": Note.SWITCH, "__contains__": Note.SWITCH, "__getitem__": Note.VARIABLE}
    for name, note in notes.items():
        setattr(kind, name, watched(getattr(kind, name), note))
