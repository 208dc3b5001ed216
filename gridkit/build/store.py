"""gridkit's CUDA binaries, installed or rebuilt into the cache, and which of them a GPU gets.

The loader, the self-test, the doctor and `gridkit rebuild` all choose here, so they agree.
docs/rebuilding.md describes the folders.
"""

import contextlib
import ctypes
import hashlib
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gridkit.base import cache, lock
from gridkit.base.findings import Code, Finding, FindingError
from gridkit.build.location import install_again
from gridkit.build.record import REBUILD, RECORD_FILE, Record
from gridkit.system.binary import coverage, fatbin
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.machine.releases import Version
from gridkit.system.python import commands

CUDA_FILE = "cuda.so"


def command(gpus: Iterable[Gpu] = (), python: str | Path = sys.executable) -> str:
    """The rebuild, as it can be pasted."""
    return commands.gridkit("rebuild", gpus, python)


def without_wgmma(finding: Finding, gpus: Iterable[Gpu], is_installing: bool) -> Finding:
    """For a kernel that failed on one of these GPUs. On 9.0, the fix names the way around wgmma."""
    if not any(gpu.capability == Arch(9, 0) for gpu in gpus):
        return finding
    setting = "GRIDKIT_WGMMA=0"
    again = install_again(setting) if is_installing else f"{setting} {command()} --force"
    return replace(finding, fix=f"To build without the wgmma kernels: {again}\n{finding.fix}")


@dataclass(frozen=True)
class Build:
    folder: Path
    record: Record
    rebuilt: bool  # False: it came with the installation.

    @property
    def binary(self) -> Path:
        return self.folder / CUDA_FILE

    def judge(self, gpu: Gpu, machine: Machine, rebuild: str = REBUILD) -> list[Finding]:
        """What stands between it and a GPU, judged from the file before any launch."""
        assert self.record.plan.toolkit, "a build for the CPU has no CUDA binary"
        runtime = Version.parse(self.record.plan.toolkit.version)
        try:
            code = fatbin.read(self.binary)
        except FindingError as error:
            fix = f"Rebuild: {rebuild}"
            return [Finding.error(f.code, f.subject, f.message, fix) for f in error.findings]
        return [
            *coverage.judge("gridkit", code, gpu, machine, rebuild, names_gpus=True),
            *coverage.judge_runtime(runtime, machine, "gridkit", f"rebuild here: {rebuild}"),
        ]


def _digest(folder: Path, *names: str) -> str:
    contents = b"".join((folder / name).read_bytes() for name in names)
    return hashlib.sha256(contents).hexdigest()[:16]


def shelf(package: Path, env: Mapping[str, str] = os.environ) -> Path:
    """The folder for an installation's rebuilds.

    The record names the sources, and the CPU binary differs with the Python and the processor.
    """
    return cache.folder(env) / "builds" / _digest(package, RECORD_FILE, "portable.so")


def _name(folder: Path, record: Record) -> str:
    """It ends in a checksum, so a damaged entry shows, and none is overwritten while in use."""
    assert record.plan.toolkit
    targets = record.plan.arch_list.replace(";", "_")
    return f"{targets}-cuda{record.plan.toolkit.version}-{_digest(folder, RECORD_FILE, CUDA_FILE)}"


def _intact(folder: Path) -> bool:
    return folder.name.endswith(f"-{_digest(folder, RECORD_FILE, CUDA_FILE)}")


def survey(shelf: Path) -> tuple[list[Build], list[Path]]:
    """The whole entries, newest first, and the damaged ones."""
    try:
        folders = list(shelf.glob("[0-9]*-cuda*"))
    except OSError:  # Such as another user's home, which holds nothing for this one.
        folders = []
    ages, damaged = {}, []
    for folder in folders:
        try:
            if _intact(folder):
                ages[folder] = (folder / RECORD_FILE).stat().st_mtime_ns
            else:
                damaged.append(folder)
        except OSError:
            damaged.append(folder)
    newest_first = sorted(ages, key=lambda folder: (ages[folder], folder), reverse=True)
    return [Build(folder, Record.load(folder), rebuilt=True) for folder in newest_first], damaged


def available(package: Path, record: Record, env: Mapping[str, str] = os.environ) -> list[Build]:
    """The rebuilds of an installation, newest first, and then its own CUDA binary if it has one."""
    rebuilt, _ = survey(shelf(package, env))
    installed = [Build(package, record, rebuilt=False)] if record.plan.toolkit else []
    return rebuilt + installed


def load_error(binary: Path) -> str | None:
    """A binary from another node of a shared home may need a newer glibc or libstdc++."""
    try:
        ctypes.CDLL(str(binary.absolute()))
    except OSError as error:
        return str(error)
    return None


def loads_here(build: Build) -> bool:
    return load_error(build.binary) is None


def choose(
    builds: Sequence[Build],
    gpu: Gpu,
    machine: Machine,
    loads: Callable[[Build], bool] = loads_here,
) -> Build | None:
    """The first with a cubin for the GPU, or else with PTX. None if none of them can run."""
    judged = [(build, build.judge(gpu, machine)) for build in builds]
    native = [build for build, findings in judged if not findings]
    through_ptx = [
        build for build, findings in judged if findings and not any(f.is_error for f in findings)
    ]
    return next(filter(loads, native + through_ptx), None)


def unwritable(folder: Path, error: OSError) -> FindingError:
    message = f"a build cannot be kept in {folder}: {error.strerror or error}."
    fix = "Point XDG_CACHE_HOME at a folder that you can write to, here and where gridkit runs."
    return FindingError(Finding.error(Code.BUILD_PROCESS, "the cache", message, fix))


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Waits for its turn."""

    def waiting() -> None:
        print("gridkit: waiting for another process's rebuild", file=sys.stderr, flush=True)

    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock.held(path, waiting))
        except OSError as error:
            raise unwritable(path.parent, error) from None
        yield


def keep(finished: Path, shelf: Path) -> Build:
    """Copies a build that has passed into the cache, where it appears whole or not at all."""
    record = Record.load(finished)
    entry = shelf / _name(finished, record)
    unfinished = shelf / f".unfinished-{uuid.uuid4().hex}"
    try:
        unfinished.mkdir(parents=True)
        for name in (CUDA_FILE, RECORD_FILE):
            shutil.copy(finished / name, unfinished)
        for damaged in survey(shelf)[1]:
            shutil.rmtree(damaged, ignore_errors=True)
        if entry.exists():  # With these very bytes, which now count as the newest.
            (entry / RECORD_FILE).touch()
        else:
            unfinished.rename(entry)
    except OSError as error:
        raise unwritable(shelf, error) from None
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    return Build(entry, record, rebuilt=True)
