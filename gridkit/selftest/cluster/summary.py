"""One report from the ranks' own. Text and JSON both come from here."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from gridkit.errors import Code, Finding, Severity
from gridkit.selftest.cluster.launch import Launch
from gridkit.selftest.report import Report
from gridkit.toolchain.machine import Machine

Entry = dict[str, Any]
ASPECTS = {"gpus": "GPUs", "driver": "driver", "torch": "torch", "gridkit": "gridkit"}
_UNKNOWN = "unknown"


def _entry(report: Report | None, status: str, **place: object) -> Entry:
    if report is None:
        fix = "Its process was killed or is frozen, or its node cannot reach rank 0's. If it is "
        fix += "only slow, raise --timeout."
        cause = Finding.error(Code.SILENT, "the self-test", "did not report in time.", fix)
        report = Report(Machine(), cut_short=cause)
    fields = report.to_json()
    del fields["schema"]
    own = [gpu.uuid or f"GPU {gpu.index}" for gpu in report.own_gpus]
    return {**place, "status": status, "tested_gpus": own, "all_reduce": None, **fields}


def entry(launch: Launch, report: Report | None = None, status: str = "silent") -> Entry:
    """Without a report, it is what stands for the rank should it never send another."""
    names = "rank", "local_rank", "local_ranks", "node", "host"
    return _entry(report, status, **{name: getattr(launch, name) for name in names})


def lost_in_all_reduce(passed: Entry) -> Entry:
    """What stands for a rank that passed its own test, should it never report again."""
    message, fix = "was not heard from after its own test.", "Its process was killed or is frozen."
    findings = [
        *passed["findings"],
        asdict(Finding.error(Code.SILENT, "the rank", message, fix)),
    ]
    return passed | {"ok": False, "status": "silent", "findings": findings}


def _blamed(entries: list[Entry]) -> Iterator[Entry]:
    """One rank breaks the all-reduce for all, so the others do not fail by it."""
    lost = any(item["status"] == "silent" for item in entries)
    for item in entries:
        result = item["all_reduce"]
        if result:
            item = item | {"all_reduce": {key: result[key] for key in ("backend", "ok")}}
            if result["outcome"] == "wrong" or (
                result["outcome"] in ("broken", "hung") and not lost
            ):
                findings = [*item["findings"], result["finding"]]
                item |= {"ok": False, "status": "failed", "findings": findings}
        yield item


def _absent(rank: int, launch: Launch, found: Iterable[Entry]) -> Entry:
    """A rank that never came. Slurm or the other ranks of its node may tell where it was."""
    place = {"host": launch.hosts[rank] if launch.hosts else _UNKNOWN, "node": None}
    for other in found:
        first = other["rank"] - other["local_rank"]
        beside = not launch.hosts and first <= rank < first + other["local_ranks"]
        if beside or (launch.hosts and other["host"] == place["host"]):
            place = {"host": other["host"], "node": other["node"]}
    return _entry(None, "silent", rank=rank, local_rank=None, local_ranks=None, **place)


def spans(numbers: Iterable[int]) -> str:
    """Such as "rank 4" or "ranks 0-3, 6"."""
    ordered = sorted(numbers)
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda p: p[1] - p[0])
    ]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def listed(names: list[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def _nodes(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Two launchers on one host, or containers of one name, are two nodes."""
    nodes = defaultdict(list)
    for item in entries:
        nodes[item["host"], item["node"]].append(item)
    repeats = Counter(host for host, _ in nodes)
    return {
        f"{host} (node {node})" if repeats[host] > 1 and node is not None else host: members
        for (host, node), members in nodes.items()
    }


def _traits(item: Entry) -> dict[str, str]:
    cards = Counter(f"{gpu['name']} ({gpu['capability']})".strip() for gpu in item["gpus"])
    driver, build = item["driver"], item["build"]
    version = driver["version"] or (driver["cuda"] and f"for CUDA {driver['cuda']}")
    built = build and f"{build['source_hash'][:8]}, for {build['plan']['arch_list'] or 'the CPU'}"
    return {
        "gpus": ", ".join(f"{n} x {card}" for card, n in sorted(cards.items())) or "none",
        "driver": version or "none",
        "torch": item["torch"]["version"] if item["torch"] else _UNKNOWN,
        "gridkit": f"{item['gridkit']} ({built})" if built else _UNKNOWN,
    }


def _describe(members: list[Entry]) -> dict[str, str]:
    """What the ranks of one node agree on, or all that they say."""
    told = [_traits(item) for item in members if item["build"] or item["gpus"]]
    return {
        aspect: " / ".join(sorted({traits[aspect] for traits in told} - {_UNKNOWN})) or _UNKNOWN
        for aspect in ASPECTS
    }


def _groups(nodes: dict[str, list[Entry]]) -> list[Entry]:
    """The usual kind of node comes first."""
    groups: dict[tuple[str, ...], Entry] = {}
    for name, members in nodes.items():
        status = ", ".join(sorted({item["status"] for item in members} - {"ok"})) or "ok"
        traits = _describe(members) | {"status": status}
        group = groups.setdefault(tuple(traits.values()), {"nodes": [], "ranks": [], **traits})
        group["nodes"].append(name)
        group["ranks"] += [item["rank"] for item in members]
    ordered = sorted(groups.values(), key=lambda g: (g["status"] != "ok", -len(g["nodes"])))
    for group in ordered:
        known = (a for a in ASPECTS if _UNKNOWN not in (group[a], ordered[0][a]))
        group["differs"] = [aspect for aspect in known if group[aspect] != ordered[0][aspect]]
    return ordered


def _own_findings(nodes: dict[str, list[Entry]]) -> Iterator[Finding]:
    """Ranks with the same finding share a line."""
    where: dict[Finding, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, members in nodes.items():
        for item in members:
            for fields in item["findings"]:
                where[Finding(**fields)][name].append(item["rank"])
    for found, places in where.items():
        subject = f"{spans(itertools.chain(*places.values()))} on {listed(list(places))}"
        message = f"{found.subject}: {found.message}"
        yield Finding(found.code, found.severity, subject, message, found.fix)


def _sharing(nodes: dict[str, list[Entry]], severity: Severity) -> Iterator[Finding]:
    """The usual sign of a GPU that has dropped out."""
    for name, members in nodes.items():
        users = defaultdict(list)
        for item in members:
            for gpu in item["tested_gpus"]:
                users[gpu].append(item["rank"])
        for gpu, ranks in users.items():
            # Without a UUID, each rank's GPU 0 may be another one.
            if len(ranks) > 1 and not gpu.startswith("GPU "):
                message = f"share {gpu}, as the node shows fewer GPUs than it has ranks."
                fix = "Count its GPUs with nvidia-smi, or start fewer ranks."
                yield Finding(Code.GPU_SHARED, severity, f"{spans(ranks)} on {name}", message, fix)


def _oddities(groups: list[Entry]) -> Iterator[Finding]:
    for group in groups:
        parts = [f"{ASPECTS[a]} {group[a]}, against {groups[0][a]}" for a in group["differs"]]
        if parts:
            message = f"differs from {listed(groups[0]['nodes'], 2)}: {'; '.join(parts)}."
            yield Finding.warning(Code.ODD_NODE, listed(group["nodes"]), message)


def _nccl_untested(entries: Iterable[Entry]) -> Iterator[Finding]:
    """A sum over gloo says nothing of the network that training on these GPUs would use."""
    reasons = {item["all_reduce"]["why_not_nccl"] for item in entries if item["all_reduce"]}
    for reason in sorted(filter(None, reasons)):
        message = f"used gloo on the CPU and left NCCL untested, because {reason}."
        fix = "To test NCCL, start one rank for each GPU. The MIG slices of a GPU count as one."
        yield Finding.warning(Code.ALL_REDUCE, "the all-reduce", message, fix)


def _cuda(entries: list[Entry]) -> str:
    states = {item["cuda"] for item in entries}
    return next(s for s in ("failed", "not-built", "no-gpu", "verified") if s in states)


def of(launch: Launch, found: dict[int, Entry], require_gpu: bool, all_reduce: bool) -> Entry:
    entries = [found.get(r) or _absent(r, launch, found.values()) for r in range(launch.ranks)]
    entries = list(_blamed(entries))
    nodes = _nodes(entries)
    groups = _groups(nodes)
    findings = [
        *_own_findings(nodes),
        *_sharing(nodes, Severity.ERROR if require_gpu else Severity.WARNING),
    ]
    nccl_untested = list(_nccl_untested(found.values()))
    findings += [*_oddities(groups), *nccl_untested]
    failed = [item["rank"] for item in entries if not item["ok"]]
    if failed:
        names = [name for name, members in nodes.items() if not all(m["ok"] for m in members)]
        message = f"{len(failed)} of {len(entries)} failed: {spans(failed)} on {listed(names)}."
    else:
        on_gpus = sum(item["cuda"] == "verified" for item in entries)
        message = f"The kernels pass on {spans(range(len(entries)))}. "
        message += f"CUDA is verified on {on_gpus or 'none'} of them."
    reduced = None
    if all_reduce:
        results = [item["all_reduce"] for item in entries if item["all_reduce"]]
        passed = len(results) == len(entries) and all(result["ok"] for result in results)
        reduced = {"backend": results[0]["backend"] if results else None, "ok": passed}
        how = f"over {reduced['backend']} {'is right' if passed else 'failed'}"
        message += f" The all-reduce {how if results else 'did not run'}."
        if nccl_untested:
            message += " NCCL is untested."
    sound = not any(finding.is_error for finding in findings)
    return {
        "schema": 1,
        "ok": sound and not failed and (reduced is None or reduced["ok"]),
        "cuda": _cuda(entries),
        "message": message,
        "all_reduce": reduced,
        "groups": groups,
        "findings": [asdict(finding) for finding in findings],
        "ranks": entries,
    }
