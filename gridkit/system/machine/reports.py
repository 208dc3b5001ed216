"""The GPUs and drivers of other machines, read from their saved reports."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import webencodings

from gridkit.base.findings import Code, Finding, UsageError
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.machine.releases import Version

SCHEMA = 1
_AGAIN = "Save it again: gridkit arch --json > FILE. With srun, add --label, or lines may mix."
# As srun --label, pdsh and torchrun --tee mark each rank's lines.
_LABEL = re.compile(r"^(?: *(?P<plain>[\w.-]+): ?|\[(?P<bracketed>\w+\d+)\]:)")
_NEXT_LINE = re.compile(r"\S.*")
_STARTS_A_REPORT = re.compile(r"\{|\[\s*(\{|$)")
_PIECE_OF_JSON = re.compile(r'^["}\]]|": ')
_LARGEST = 2**28


def _refuse(name: str, message: str, fix: str = _AGAIN) -> UsageError:
    return UsageError(Finding.error(Code.UNREADABLE, name, message, fix))


def _text(name: str) -> str:
    try:
        is_stdin = name == "-"
        source = sys.stdin.fileno() if is_stdin else Path(name)
        with open(source, "rb", closefd=not is_stdin) as file:
            data = file.read(_LARGEST)
    except OSError as error:
        raise _refuse(name, f"cannot be read: {error.strerror}.", "Check the path.") from None
    text: str = webencodings.decode(data, "utf-8")[0]  # PowerShell's redirection writes UTF-16.
    return text


def _unlabelled(text: str) -> str:
    """Takes the labels off, and puts each rank's lines together."""
    by_rank: dict[str | None, list[str]] = defaultdict(list)
    for line in text.splitlines():
        if label := _LABEL.match(line):
            rank = label["plain"] or label["bracketed"]
            by_rank[rank].append(line[label.end() :])
        else:
            by_rank[None].append(line)
    return "\n".join(line for lines in by_rank.values() for line in lines)


def _objects(name: str, skipped: list[str]) -> Iterator[Any]:
    """Lines between reports, such as srun's own, are skipped unless they look like part of one."""
    text, at, decoder = _unlabelled(_text(name)), 0, json.JSONDecoder()
    while line := _NEXT_LINE.search(text, at):
        if _STARTS_A_REPORT.match(line[0]):
            try:
                found, at = decoder.raw_decode(text, line.start())
            except (ValueError, RecursionError) as error:
                raise _refuse(name, f"is damaged or cut short: {error}.") from None
            yield from found if isinstance(found, list) else [found]
        elif _PIECE_OF_JSON.search(line[0]):
            raise _refuse(name, f"is damaged: {line[0][:60]!r} belongs to no report.")
        else:
            skipped.append(line[0])
            at = line.end()


def _gpu(fields: dict[str, Any]) -> Gpu:
    numbers = re.fullmatch(r"([1-9]\d?)\.(\d)", fields["capability"], re.ASCII)
    if numbers is None:
        raise ValueError(f"{fields['capability']!r} is no capability")
    return Gpu(str(fields.get("name") or ""), Arch(int(numbers[1]), int(numbers[2])))


def _machine(fields: dict[str, Any]) -> Machine:
    driver, gpus = fields.get("driver") or {}, fields["gpus"]
    cuda = driver.get("cuda")
    if not isinstance(gpus, list) or not (cuda is None or re.fullmatch(r"\d+\.\d+", cuda)):
        raise ValueError("gpus must be a list, and driver.cuda a version")
    release = driver.get("version")
    return Machine(tuple(map(_gpu, gpus)), cuda and Version.parse(cuda), release and str(release))


def _machines(name: str, report: Any) -> list[Machine]:
    schema = report.get("schema") if isinstance(report, dict) else None
    if type(schema) is not int or schema < 1:
        raise _refuse(name, 'expected a report of gridkit, found JSON without its "schema".')
    if schema > SCHEMA:
        message = f"expected schema {SCHEMA} or older, found {schema}."
        raise _refuse(name, message, "Upgrade gridkit here to read it.")
    try:
        return [_machine(fields) for fields in report.get("ranks", [report])]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise _refuse(name, f"is damaged, or not from `arch` or `selftest`: {cause}.") from None


def _silent_hosts(saved: list[Any]) -> list[str]:
    """The host of each rank of a self-test that never said which GPUs it has."""
    hosts = []
    for report in saved:
        for rank in report.get("ranks", ()):
            if rank.get("status") == Code.SILENT and not rank["gpus"]:
                hosts.append(str(rank.get("host")))
    return hosts


def _read_file(name: str) -> tuple[list[Machine], list[Finding]]:
    skipped: list[str] = []
    saved = list(_objects(name, skipped))
    machines = [machine for report in saved for machine in _machines(name, report)]
    if not machines:
        raise _refuse(name, "expected a JSON report, found none.")

    warnings = []
    if skipped:
        example = skipped[0][:80]
        message = f"{len(skipped)} lines are no report and were skipped, such as {example!r}."
        warnings.append(Finding.warning(Code.UNREADABLE, name, message))
    silent = _silent_hosts(saved)
    if silent:
        hosts = ", ".join(dict.fromkeys(silent))
        message = f"ranks on {hosts} never reported, so their GPUs may be missing."
        warnings.append(Finding.warning(Code.SILENT, name, message, "Run the self-test again."))
    with_gpus = [machine for machine in machines if machine.gpus]
    without_gpus = len(machines) - len(with_gpus) - len(silent)
    if without_gpus:
        message = f"{without_gpus} of its {len(machines)} reports show no GPU, and add nothing."
        fix = "Make them where the GPUs are visible, as under srun --gpus-per-node."
        warnings.append(Finding.warning(Code.DRIVER, name, message, fix))
    return with_gpus, warnings


def read(names: Sequence[str]) -> tuple[Machine, list[Finding]]:
    """One machine with each kind of GPU and the oldest driver, and warnings about the files."""
    machines, warnings = [], []
    for name in names:
        in_file, about_file = _read_file(name)
        machines += in_file
        warnings += about_file
    gpus = tuple(dict.fromkeys(gpu for machine in machines for gpu in machine.gpus))
    with_driver = [machine for machine in machines if machine.cuda]
    oldest = min(with_driver, key=lambda machine: machine.cuda or (), default=Machine())
    return Machine(gpus, oldest.cuda, oldest.driver_version), warnings
