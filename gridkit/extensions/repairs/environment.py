"""The repairs that need no edit, as variables for builds that gridkit does not run."""

import hashlib
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from gridkit.base import cache
from gridkit.extensions.plan import Setup
from gridkit.extensions.repairs import aten, cuda, moved, overlay
from gridkit.extensions.repairs.installed import Installed
from gridkit.extensions.repairs.rule import OURS

_PRELUDE = "gridkit_prelude.h"
_PRELUDE_TEXT = """\
#include <float.h>
#include <limits.h>
#ifdef __cplusplus
#include <cstdint>
#endif
"""


def _headers(installed: Installed) -> dict[str, str]:
    successors = {
        header: successor
        for header, successor in (moved.TH | moved.MOVED).items()
        if moved.is_missing(header, successor, installed)
    }
    additions = {}
    if aten.lacks_macro(installed, "AT_CHECK"):
        additions["c10/util/Exception.h"] = f"{OURS}/checks.h"
    if aten.lacks_dispatch_on_type(installed):
        additions["ATen/Dispatch.h"] = f"{OURS}/dispatch.h"
    texts = overlay.our_headers([*successors.values(), *additions.values()])
    texts |= {header: overlay.stand_in(header, new) for header, new in successors.items()}
    texts |= {
        name: f"#include_next <{name}>\n#include <{our}>\n" for name, our in additions.items()
    }
    calls = {old: new for old, new in cuda.THREAD_CALLS.items() if cuda.lacks_call(installed, old)}
    texts[_PRELUDE] = _PRELUDE_TEXT + "".join(f"#define {a} {b}\n" for a, b in calls.items())
    return texts


def _create(folder: Path, texts: Mapping[str, str]) -> None:
    """All at once, because the ranks of a job start together."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        overlay.write(Path(scratch, "new"), texts)
        try:
            Path(scratch, "new").rename(folder)
        except OSError:
            overlay.write(folder, texts)


def variables_for_any_project(setup: Setup, env: Mapping[str, str], create: bool) -> dict[str, str]:
    """What to set on top of `env`. Setting them twice changes nothing. CPATH ends in ours."""
    texts = _headers(Installed.of(setup))
    digest = hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()
    folder = cache.folder(env) / "repairs" / digest[:16]
    if create and not all((folder / name).exists() for name in texts):
        _create(folder, texts)
    paths = [Path(entry) for entry in env.get("CPATH", "").split(os.pathsep) if entry]
    others = [str(path) for path in paths if path.parent != folder.parent]
    settings = {"CPATH": os.pathsep.join([*others, str(folder)])}
    if setup.toolkit:
        # nvcc splits this variable at spaces and commas, so such a path is left to CPATH.
        prelude = _PRELUDE if re.search(r"[^\w/.+-]", str(folder)) else folder / _PRELUDE
        flags = [f for f in env.get("NVCC_APPEND_FLAGS", "").split() if not f.endswith(_PRELUDE)]
        settings["NVCC_APPEND_FLAGS"] = " ".join([f"--pre-include={prelude}", *flags])
    return settings
