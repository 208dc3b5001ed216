"""One report from the ranks' own. Text and JSON both come from here."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from gridkit.base.findings import Code, Finding, Severity
from gridkit.build.check.report import SelfTestReport
from gridkit.build.record import CudaStatus
from gridkit.selftest.cluster.launch import Launch
from gridkit.selftest.cluster.statuses import RankStatus, SumOutcome
from gridkit.system.machine.gpus import Machine

Entry = dict[str, Any]
ASPECTS = {"gpus": "GPUs", "driver": "driver", "torch": "torch", "gridkit": "gridkit"}
_UNKNOWN = "unknown"


def _entry(report: SelfTestReport | None, status: RankStatus, **place: object) -> Entry:
    if report is None:
        fix = "Its process was killed or is frozen, or its node cannot reach rank 0's. If it is "
        fix += "only slow, raise --timeout."
        cause = Finding.error(Code.SILENT, "the self-test", "did not report in time.", fix)
        report = SelfTestReport(Machine(), cut_short=cause)
    own = [gpu.uuid or f"GPU {gpu.index}" for gpu in report.own_gpus]
    return {**place, "status": status, "tested_gpus": own, "all_reduce": None, **report.to_json()}


def entry(
    launch: Launch, report: SelfTestReport | None = None, status: RankStatus = RankStatus.SILENT
) -> Entry:
    """Without a report, it is what stands for the rank should it never send another."""
    return _entry(
        report,
        status,
        rank=launch.rank,
        local_rank=launch.local_rank,
        local_ranks=launch.local_ranks,
        node=launch.node,
        host=launch.host,
    )


def lost_in_all_reduce(passed: Entry) -> Entry:
    """What stands for a rank that passed its own test, should it never report again."""
    message, fix = "was not heard from after its own test.", "Its process was killed or is frozen."
    findings = [
        *passed["findings"],
        asdict(Finding.error(Code.SILENT, "the rank", message, fix)),
    ]
    return passed | {"ok": False, "status": RankStatus.SILENT, "findings": findings}


def _is_to_blame(outcome: SumOutcome, a_rank_was_lost: bool) -> bool:
    if outcome in (SumOutcome.BROKEN, SumOutcome.HUNG):
        return not a_rank_was_lost
    return outcome == SumOutcome.WRONG


def _blamed(entries: list[Entry]) -> Iterator[Entry]:
    """One rank breaks the all-reduce for all, so the others do not fail by it."""
    a_rank_was_lost = any(item["status"] == RankStatus.SILENT for item in entries)
    for item in entries:
        result = item["all_reduce"]
        if result:
            item = item | {"all_reduce": {"backend": result["backend"], "ok": result["ok"]}}
            if _is_to_blame(SumOutcome(result["outcome"]), a_rank_was_lost):
                findings = [*item["findings"], result["finding"]]
                item |= {"ok": False, "status": RankStatus.FAILED, "findings": findings}
        yield item


def _absent(rank: int, launch: Launch, found: Iterable[Entry]) -> Entry:
    """A rank that never came. Slurm or the other ranks of its node may tell where it was."""
    place = {"host": launch.hosts[rank] if launch.hosts else _UNKNOWN, "node": None}
    for other in found:
        if launch.hosts:
            same_node = other["host"] == place["host"]
        else:
            first = other["rank"] - other["local_rank"]
            same_node = first <= rank < first + other["local_ranks"]
        if same_node:
            place = {"host": other["host"], "node": other["node"]}
    return _entry(None, RankStatus.SILENT, rank=rank, local_rank=None, local_ranks=None, **place)


def spans(numbers: Iterable[int]) -> str:
    """Such as "rank 4" or "ranks 0-3, 6"."""
    ordered = sorted(numbers)
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def listed(names: list[str], most: int = 8) -> str:
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text


def _nodes(entries: list[Entry]) -> dict[str, list[Entry]]:
    """Two launchers on one host, or containers of one name, are two nodes."""
    nodes = defaultdict(list)
    for item in entries:
        nodes[item["host"], item["node"]].append(item)
    repeats = Counter(host for host, _ in nodes)
    named = {}
    for (host, node), members in nodes.items():
        needs_number = repeats[host] > 1 and node is not None
        name = f"{host} (node {node})" if needs_number else host
        named[name] = members
    return named


def _driver_of(item: Entry) -> str:
    driver = item["driver"]
    if driver["version"]:
        return str(driver["version"])
    return f"for CUDA {driver['cuda']}" if driver["cuda"] else "none"


def _gridkit_of(item: Entry) -> str:
    build = item["build"]
    if not build:
        return _UNKNOWN
    target = build["plan"]["arch_list"] or "the CPU"
    return f"{item['gridkit']} ({build['source_hash'][:8]}, for {target})"


def _traits(item: Entry) -> dict[str, str]:
    cards = Counter(f"{gpu['name']} ({gpu['capability']})".strip() for gpu in item["gpus"])
    return {
        "gpus": ", ".join(f"{n} x {card}" for card, n in sorted(cards.items())) or "none",
        "driver": _driver_of(item),
        "torch": item["torch"]["version"] if item["torch"] else _UNKNOWN,
        "gridkit": _gridkit_of(item),
    }


def _describe(members: list[Entry]) -> dict[str, str]:
    """What the ranks of one node agree on, or all that they say."""
    told = [_traits(item) for item in members if item["build"] or item["gpus"]]
    description = {}
    for aspect in ASPECTS:
        known = {traits[aspect] for traits in told} - {_UNKNOWN}
        description[aspect] = " / ".join(sorted(known)) if known else _UNKNOWN
    return description


def _differs(ours: str, usual: str) -> bool:
    return ours != usual and _UNKNOWN not in (ours, usual)


def _groups(nodes: dict[str, list[Entry]]) -> list[Entry]:
    """The usual kind of node comes first: the largest group of those that passed."""
    groups: dict[tuple[str, ...], Entry] = {}
    for name, members in nodes.items():
        troubles = {item["status"] for item in members} - {RankStatus.OK}
        status = ", ".join(sorted(troubles)) if troubles else RankStatus.OK
        traits = _describe(members) | {"status": status}
        group = groups.setdefault(tuple(traits.values()), {"nodes": [], "ranks": [], **traits})
        group["nodes"].append(name)
        group["ranks"] += [item["rank"] for item in members]

    def passed_then_largest(group: Entry) -> tuple[bool, int]:
        return group["status"] != RankStatus.OK, -len(group["nodes"])

    ordered = sorted(groups.values(), key=passed_then_largest)
    usual = ordered[0]
    for group in ordered:
        group["differs"] = [aspect for aspect in ASPECTS if _differs(group[aspect], usual[aspect])]
    return ordered


def _own_findings(nodes: dict[str, list[Entry]]) -> Iterator[Finding]:
    """Ranks with the same finding share a line."""
    where: dict[Finding, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, members in nodes.items():
        for item in members:
            for fields in item["findings"]:
                where[Finding.from_json(fields)][name].append(item["rank"])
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


def _worst_cuda(entries: list[Entry]) -> CudaStatus:
    worst_first = [CudaStatus.FAILED, CudaStatus.NOT_BUILT, CudaStatus.NO_GPU, CudaStatus.VERIFIED]
    return min((CudaStatus(item["cuda"]) for item in entries), key=worst_first.index)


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
        on_gpus = sum(item["cuda"] == CudaStatus.VERIFIED for item in entries)
        message = f"The kernels pass on {spans(range(len(entries)))}. "
        message += f"CUDA is verified on {on_gpus or 'none'} of them."
    reduced = None
    if all_reduce:
        results = [item["all_reduce"] for item in entries if item["all_reduce"]]
        passed = len(results) == len(entries) and all(result["ok"] for result in results)
        reduced = {"backend": results[0]["backend"] if results else None, "ok": passed}
        if not results:
            message += " The all-reduce did not run."
        elif passed:
            message += f" The all-reduce over {reduced['backend']} is right."
        else:
            message += f" The all-reduce over {reduced['backend']} failed."
        if nccl_untested:
            message += " NCCL is untested."
    sound = not any(finding.is_error for finding in findings)
    return {
        "ok": sound and not failed and (reduced is None or reduced["ok"]),
        "cuda": _worst_cuda(entries),
        "message": message,
        "all_reduce": reduced,
        "groups": groups,
        "findings": [asdict(finding) for finding in findings],
        "ranks": entries,
    }
