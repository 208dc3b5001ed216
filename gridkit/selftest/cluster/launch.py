"""This process's place among the ranks, read from the launcher's variables."""

import itertools
import math
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from gridkit.base import process
from gridkit.base.findings import Code, Finding, UsageError


@dataclass(frozen=True)
class Launch:
    rank: int
    ranks: int
    local_rank: int
    local_ranks: int
    node: int
    host: str
    address: str  # Of the store.
    port: int
    serves: bool  # Whether this process holds the store. Under torchrun its agent does.
    hosts: tuple[str, ...] = ()  # Of each rank, where the launcher tells.


def _invalid(name: str, expected: str, found: str | None) -> UsageError:
    message = f"expected {expected}, found {'nothing' if found is None else repr(found)}."
    fix = "Start the ranks with torchrun or srun, or pass --local to test this machine alone."
    return UsageError(Finding.error(Code.SETTING, name, message, fix))


def _number(
    env: Mapping[str, str], name: str, default: int | None = None, low: int = 0, high: int = 2**32
) -> int:
    text = env.get(name, "").strip()
    if not text and default is not None:
        return default
    if not re.fullmatch(r"\d{1,10}", text, re.ASCII) or not low <= int(text) <= high:
        raise _invalid(name, f"a number from {low} to {high}", env.get(name))
    return int(text)


def _expand_numbers(text: str) -> list[str]:
    """Turns "08-10,3" into 08, 09, 10 and 3. A range keeps the width of its first number."""
    numbers = []
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        for number in range(int(first), int(last or first) + 1):
            numbers.append(str(number).zfill(len(first)))
    return numbers


def expand_hosts(text: str) -> list[str]:
    """Slurm's "a[01-03,7],b". scontrol would do it, but a container has none."""
    hosts: list[str] = []
    # Only the commas outside brackets separate patterns.
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        choices = []
        for at, part in enumerate(re.split(r"[\[\]]", pattern)):
            in_brackets = at % 2 == 1
            choices.append(_expand_numbers(part) if in_brackets else [part])
        hosts += ["".join(parts) for parts in itertools.product(*choices)]
    return hosts


def _expand_counts(text: str) -> list[int]:
    """Slurm's tasks on each node: "8(x2),4" is 8, 8 and 4."""
    counts = []
    for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        counts += [int(count)] * int(times or 1)
    return counts


def _address_of(node: str) -> str:
    """Slurm's name for a node need not be one that the network knows."""
    try:
        socket.getaddrinfo(node, None)
    except OSError:
        said = process.run(["scontrol", "show", "node", node], 10).output
        if address := re.search(r"\bNodeAddr=(\S+)", said):
            return address[1]
    return node


def _from_torchrun(env: Mapping[str, str]) -> Launch:
    ranks = _number(env, "WORLD_SIZE", low=1)
    rank, local_rank = _number(env, "RANK", high=ranks - 1), _number(env, "LOCAL_RANK", 0)
    if not env.get("MASTER_ADDR"):
        raise _invalid("MASTER_ADDR", "rank 0's host", None)
    # Launchers that set LOCAL_RANK alone start one process for each GPU.
    usual = max(2, local_rank + 1) if "LOCAL_RANK" in env else 1
    return Launch(
        rank=rank,
        ranks=ranks,
        local_rank=local_rank,
        local_ranks=_number(env, "LOCAL_WORLD_SIZE", usual, low=1),
        node=_number(env, "GROUP_RANK", rank - local_rank),
        host=env.get("NODE_NAME") or env.get("SLURMD_NODENAME") or socket.gethostname(),
        address=env["MASTER_ADDR"],
        port=_number(env, "MASTER_PORT", low=1, high=65535),
        serves=rank == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
    )


def _from_slurm(env: Mapping[str, str], ranks: int) -> Launch:
    rank, node = _number(env, "SLURM_PROCID", high=ranks - 1), _number(env, "SLURM_NODEID", 0)
    nodes = expand_hosts(env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", ""))
    if not nodes and not env.get("MASTER_ADDR"):
        raise _invalid("SLURM_STEP_NODELIST", "the step's nodes", None)
    tasks = env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", "")
    counts = _expand_counts(tasks)
    hosts = [host for host, count in zip(nodes, counts, strict=False) for _ in range(count)]
    in_blocks = env.get("SLURM_DISTRIBUTION", "block").startswith(("block", "*"))
    known = len(hosts) == ranks and (in_blocks or ranks == len(nodes))
    # Below the ports that the kernel hands out, and different for steps that share a node.
    job, step = _number(env, "SLURM_JOB_ID", 0), _number(env, "SLURM_STEP_ID", 0)
    port = 20000 + (job * 101 + step) % 10000
    even_share = math.ceil(ranks / max(1, len(nodes)))
    return Launch(
        rank=rank,
        ranks=ranks,
        local_rank=_number(env, "SLURM_LOCALID", 0),
        local_ranks=counts[node] if node < len(counts) else even_share,
        node=node,
        host=env.get("SLURMD_NODENAME") or socket.gethostname(),
        address=env.get("MASTER_ADDR") or _address_of(nodes[0]),
        port=_number(env, "MASTER_PORT", port, low=1, high=65535),
        serves=rank == 0,
        hosts=tuple(hosts) if known else (),
    )


def detect(env: Mapping[str, str]) -> Launch | None:
    """torchrun comes first, as srun often starts it."""
    if env.get("RANK") and env.get("WORLD_SIZE"):
        return _from_torchrun(env)
    # A batch script and an interactive shell have a task's variables too, and no peers.
    # Slurm gives them no step, or one of its special steps, which have the highest numbers.
    special = _number(env, "SLURM_STEP_ID", 2**32) >= 0xFFFFFFF0
    if special or "SLURM_PROCID" not in env or "SLURM_PTY_PORT" in env:
        return None
    name = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in env else "SLURM_NTASKS"
    return _from_slurm(env, _number(env, name, low=1))
