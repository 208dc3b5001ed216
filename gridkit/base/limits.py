"""The processors and the memory that this process may use, in a container or a batch job too."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gridkit.base.findings import Code, Finding

# What compilers, shells and ninja print when memory runs out.
SIGNS_OF_A_KILL = (
    r"Killed signal terminated program",
    r"Killed \(program",
    r"^(?:.*(?:nvcc|cicc|ptxas).*)?Killed$",
    r"died due to signal 9",
    r"exit (?:code|status):? 137\b",
    r"\[code=137\]",
    r"virtual memory exhausted",
    r"out of memory allocating \d+ bytes",
    r"(?:catastrophic error|LLVM ERROR): out of memory",
)
_KILL = re.compile("|".join([*SIGNS_OF_A_KILL, "unable to execute command: Killed"]), re.I)
KILLED_ALONE = Finding.error(
    Code.BUILD_PROCESS,
    "compiler",
    "it was killed even as the only job, most likely for lack of memory.",
    "Build for fewer architectures, or ask for more memory. A login node, WSL and Docker Desktop "
    "have limits of their own.",
)


def shows_a_kill(output: str) -> bool:
    return any(_KILL.search(line.strip()) for line in output.splitlines())


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's control groups and their parents, in both versions of the interface."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def processors(root: Path = Path("/")) -> int:
    allowed = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu", root):
        words = _words(group / "cpu.max")
        words = words or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdecimal():
            allowed.append(math.ceil(int(words[0]) / int(words[1])))
    return min(allowed)


def memory(root: Path = Path("/")) -> int:
    """The bytes that can be taken without swapping, or the group's limit if that is lower."""
    words = _words(root / "proc/meminfo")
    if "MemAvailable:" in words:
        allowed = [int(words[words.index("MemAvailable:") + 1]) * 1024]
    else:
        allowed = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups("memory", root):
        limits = _words(group / "memory.max") + _words(group / "memory.limit_in_bytes")
        allowed += [int(limit) for limit in limits if limit.isdecimal()]
    return min(allowed)
