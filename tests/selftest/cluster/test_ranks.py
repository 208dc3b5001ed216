"""Real launchers and ranks on the loopback interface."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.helpers import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def run(fake_driver):
    """Starts commands side by side, each with its own variables."""

    def start_all(commands, faults=None):
        env = fake_driver.env(PYTHONPATH=str(Path(__file__).parent / "faults"))
        env |= {f"FAULT_{rank}": fault for rank, fault in (faults or {}).items()}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
        started = [
            subprocess.Popen([sys.executable, "-m", *map(str, words)], env=env | more, **pipes)
            for words, more in commands
        ]
        try:
            return [(*process.communicate(timeout=400), process.returncode) for process in started]
        finally:
            for process in started:
                process.kill()

    return start_all


def torchrun(ranks, *flags, nodes=1):
    where = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nnodes", nodes]
    launcher = ["torch.distributed.run", *where, "--nproc-per-node", ranks]
    return [
        (
            [*launcher, "--node-rank", node, "-m", "gridkit.selftest", *flags],
            {"NODE_NAME": f"n{node}"},
        )
        for node in range(nodes)
    ]


def srun(nodes, *flags):
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": f"n[1-{nodes}]", "SLURM_LOCALID": "0"}
    step |= {"SLURM_STEP_NUM_TASKS": str(nodes), "SLURM_STEP_TASKS_PER_NODE": f"1(x{nodes})"}
    step |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    places = (
        {"SLURM_PROCID": str(n), "SLURM_NODEID": str(n), "SLURMD_NODENAME": f"n{n + 1}"}
        for n in range(nodes)
    )
    return [(["gridkit.selftest", *flags], step | place) for place in places]


def statuses(out):
    return [rank["status"] for rank in json.loads(out)["ranks"]]


def test_healthy_ranks_print_one_report(run):
    ((out, err, status),) = run(torchrun(2, "--json", "--all-reduce"))
    assert (status, statuses(out)) == (0, ["ok", "ok"]), err
    report = json.loads(out)
    assert report["all_reduce"] == {"backend": "gloo", "ok": True}
    assert report["cuda"] != "verified" and len(report["groups"]) == 1
    assert all(rank["checks"] for rank in report["ranks"])


@pytest.mark.slow
def test_eight_ranks_with_a_wrong_and_a_crashed_one(run):
    ((out, _, status),) = run(torchrun(8, "--json", "--all-reduce"), {2: "wrong", 5: "crash"})
    assert (status, statuses(out)) == (1, ["ok", "ok", "failed", "ok", "ok", "crashed", "ok", "ok"])
    report = json.loads(out)
    assert report["message"] == "2 of 8 failed: ranks 2, 5 on n0. The all-reduce did not run."
    wrong, crashed = report["findings"]
    assert (wrong["code"], wrong["subject"]) == ("wrong_result", "rank 2 on n0")
    assert "crashed (Segmentation fault) at: gridding in float32" in crashed["message"]


@pytest.mark.slow
def test_a_hung_rank_is_named_with_its_step(run):
    ((out, _, status),) = run(torchrun(2, "--timeout", "35"), {1: "hang"})
    assert status == 1 and "[hung] rank 1 on n0: the self-test: hung at: gridding in float32" in out
    assert "FAILED. 1 of 2 failed" in out


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_is_named_even_if_it_was_to_report(run, victim):
    ((out, err, status),) = run(torchrun(2, "--json"), {victim: "killed"})
    assert status == 1 and statuses(out)[victim] == "silent", err
    assert statuses(out)[1 - victim] in ("ok", "stopped")
    assert json.loads(out)["ranks"][victim]["host"] == "n0"


@pytest.mark.slow
def test_two_launchers_show_the_odd_node_and_both_fail(run):
    commands = torchrun(2, "--all-reduce", nodes=2)
    first, second = run(commands, {2: "old torch", 3: "lossy network"})
    assert (first[2], second[2], second[0]) == (1, 1, "")
    assert "1 node: n0 (ranks 0-1) passed" in first[0]
    assert "[odd_node] n1: differs from n0: torch" in first[0] and "2.5.0" in first[0]
    assert "rank 3 on n1: the all-reduce: gave 2 wrong sums" in first[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status"), [("killed in the all-reduce", "silent"), ("no network", "failed")]
)
def test_only_the_rank_that_broke_the_all_reduce_is_blamed(run, fault, status):
    ((out, _, code),) = run(torchrun(2, "--json", "--all-reduce"), {1: fault})
    assert (code, statuses(out), json.loads(out)["all_reduce"]["ok"]) == (1, ["ok", status], False)


@pytest.mark.slow
def test_ranks_meet_again_in_a_store_that_outlives_them(run):
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    env["TORCHELASTIC_USE_AGENT_STORE"] = "True"

    def rank(number, *flags):
        counted = {"RANK": str(number), "TORCHELASTIC_RESTART_COUNT": str(number)}
        return ["gridkit.selftest", "--json", *flags], env | counted

    assert statuses(run([rank(0, "--timeout", "8")])[0][0])[1] == "silent"
    assert statuses(run([rank(0), rank(1)])[0][0]) == ["ok", "ok"]


def test_slurms_variables(run):
    first, second = run(srun(2, "--json"))
    assert (first[2], second[2], second[0]) == (0, 0, "")
    assert json.loads(first[0])["groups"][0]["nodes"] == ["n1", "n2"]


@pytest.mark.slow
def test_a_node_that_never_starts_is_named(run):
    (out, _, status), _ = run(srun(2, "--timeout", "25"), {1: "absent"})
    assert status == 1 and "[silent] rank 1 on n2" in out


@pytest.mark.slow
def test_without_rank_0_the_others_say_so(run):
    _, (out, err, status) = run(srun(2, "--timeout", "10"), {0: "absent"})
    assert (status, out) == (1, "") and "rank 1 on n2: cannot use the store at 127.0.0.1" in err


def test_a_time_limit_alone_keeps_the_usual_report(run):
    ((out, _, status),) = run(
        [(["gridkit.selftest", "--json", "--timeout", "5m"], {})], {None: "crash"}
    )
    report = json.loads(out)
    assert (status, report["findings"][0]["code"], "ranks" in report) == (1, "crashed", False)


@pytest.mark.parametrize("flags", [["--all-reduce"], ["--timeout", "nan"], ["--timeout", "0"]])
def test_wrong_usage(run, flags):
    ((_, err, status),) = run([(["gridkit.selftest", *flags], {})])
    assert status == 2 and "expected" in err
