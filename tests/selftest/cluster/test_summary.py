import socket
from dataclasses import replace

import pytest

from gridkit.base.findings import UsageError
from gridkit.build import loader
from gridkit.build.check.report import SelfTestReport
from gridkit.selftest.cluster import launch, summary
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.driver import detect
from gridkit.system.machine.gpus import Gpu, Machine
from gridkit.system.machine.releases import Version

STEP = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "4",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "2",
    "SLURM_NTASKS": "64",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NODELIST": "gpu[09-10],x",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
}


@pytest.fixture(autouse=True)
def _no_name_service(monkeypatch):
    def unknown(*_):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setenv("PATH", "")


def machine(node, count=2, name="A100", release="580.65"):
    gpus = tuple(Gpu(name, Arch(8, 0), index, f"GPU-{node}-{index}") for index in range(count))
    return Machine(gpus, Version(13, 0), release)


def summarise(machines, require_gpu=False, without=()):
    first = launch.Launch(0, 2 * len(machines), 0, 2, 0, "", "", 1, True)
    found = {}
    for rank in set(range(first.ranks)) - set(without):
        node, local = divmod(rank, 2)
        place = replace(first, rank=rank, local_rank=local, node=node, host=f"n{node}")
        report = SelfTestReport(
            machines[node], loader.record(), {"version": "2.13"}, local_rank=local
        )
        found[rank] = summary.entry(place, report, "ok")
    return summary.of(first, found, require_gpu, False)


def test_host_lists():
    hosts = "a[08-10,3],b,r[1-2]n[0-1].x"
    wanted = ["a08", "a09", "a10", "a3", "b", "r1n0.x", "r1n1.x", "r2n0.x", "r2n1.x"]
    assert launch.expand_hosts(hosts) == wanted


def test_slurm_is_asked_for_a_node_that_the_network_does_not_know(tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "NodeName=$3 NodeAddr=$3.ib Port=1"')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert launch.detect(STEP).address == "gpu09.ib"


def test_a_step_of_slurm():
    place = launch.detect(STEP)
    assert (place.ranks, place.local_ranks, place.address) == (5, 1, "gpu09")
    assert place.hosts == ("gpu09", "gpu09", "gpu10", "gpu10", "x")
    assert launch.detect(STEP | {"SLURM_STEP_ID": "1"}).port != place.port
    assert launch.detect(STEP | {"SLURM_DISTRIBUTION": "cyclic"}).hosts == ()


@pytest.mark.parametrize(
    "env",
    [
        {"SLURM_PROCID": "0", "SLURM_NTASKS": "64", "SLURM_JOB_ID": "7"},
        STEP | {"SLURM_STEP_ID": "4294967290"},
        STEP | {"SLURM_PTY_PORT": "1"},
    ],
    ids=["sbatch", "salloc", "srun --pty"],
)
def test_a_shell_in_a_job_has_no_peers(env):
    assert launch.detect(env) is None


def test_torchrun_inside_srun_counts_and_bad_variables_are_named():
    inner = {"RANK": "3", "WORLD_SIZE": "16", "MASTER_ADDR": "a", "MASTER_PORT": "5"}
    assert launch.detect(STEP | inner).ranks == 16
    for name, value in (("RANK", "16"), ("MASTER_ADDR", ""), ("MASTER_PORT", "http")):
        with pytest.raises(UsageError, match=f"^{name}: expected"):
            launch.detect(inner | {name: value})


@pytest.mark.parametrize(
    ("count", "local_rank", "indices"), [(4, None, [0, 1, 2, 3]), (4, 2, [2]), (1, 3, [0])]
)
def test_which_gpus_a_rank_tests(count, local_rank, indices):
    report = SelfTestReport(machine(0, count), local_rank=local_rank)
    assert [gpu.index for gpu in report.own_gpus] == indices


def test_identical_nodes_are_grouped_and_odd_ones_shown():
    report = summarise(
        [machine(0, name="A800"), machine(1), machine(2), machine(3, release="590.1")]
    )
    groups = [(group["nodes"], group["differs"]) for group in report["groups"]]
    assert groups == [(["n1", "n2"], []), (["n0"], ["gpus"]), (["n3"], ["driver"])]
    assert report["ok"] and "590.1, against 580.65" in report["findings"][1]["message"]


@pytest.mark.parametrize("require_gpu", [False, True])
def test_a_node_that_lost_a_gpu(require_gpu):
    report = summarise([machine(0), machine(1), machine(2, 1)], require_gpu)
    found = [(finding["code"], finding["subject"]) for finding in report["findings"]]
    assert found == [("gpu_shared", "ranks 4-5 on n2"), ("odd_node", "n2")]
    assert report["ok"] != require_gpu


@pytest.mark.parametrize("kind", ["whole", "before-11.4"])
def test_ranks_on_two_mig_slices_share_no_gpu(fake_driver, kind):
    report = summarise([detect(fake_driver.env(80, kind=kind, FAKE_SLICES_0="2"))], True)
    assert report["findings"] == []
    assert report["groups"][0]["gpus"] == "2 x Fake [bold] GPU 80 MIG 1g.10gb (8.0)"


def test_ranks_on_one_mig_slice_share_it(fake_driver):
    report = summarise([detect(fake_driver.env(80, FAKE_SLICES_0="1"))])
    (finding,) = report["findings"]
    assert finding["code"] == "gpu_shared" and "share MIG-" in finding["message"]


def test_a_missing_rank_is_placed_by_its_neighbour():
    report = summarise([machine(0), machine(1)], without=[2])
    assert not report["ok"] and report["message"] == "1 of 4 failed: rank 2 on n1."
