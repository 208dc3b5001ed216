"""Which back end the all-reduce gets. The ranks are threads around a real store."""

from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch

from gridkit.build import loader
from gridkit.build.check.report import SelfTestReport
from gridkit.selftest.cluster import gather, tasks
from gridkit.selftest.cluster.launch import Launch
from gridkit.system.machine.arch import Arch
from gridkit.system.machine.gpus import Gpu, Machine


class Passed(SelfTestReport):
    """A rank whose own test passed, on a GPU if it has one."""

    @property
    def cuda(self):
        return "verified" if self.machine.gpus else "no-gpu"


def gpu(index, uuid, parent=None):
    return Gpu("Card", Arch(8, 0), index, uuid, parent)


@pytest.fixture
def run(monkeypatch):
    """Takes each rank's host and GPUs. Returns the report, and the GPU that each would sum on."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    used, reports = {}, []

    def all_reduce(launch, prefix, index, seconds, stop):
        used[launch.rank] = index
        return "ok", None

    monkeypatch.setattr(tasks, "run_all_reduce", all_reduce)

    def run_all(*places):
        hosts = [host for host, _ in places]

        def run_one(number):
            host, gpus = places[number]
            local_rank = hosts[:number].count(host)
            launch = Launch(
                rank=number,
                ranks=len(places),
                local_rank=local_rank,
                local_ranks=hosts.count(host),
                node=hosts.index(host),
                host=host,
                address="127.0.0.1",
                port=store.port,
                serves=False,
            )
            report = Passed(Machine(tuple(gpus)), loader.record(), local_rank=local_rank)
            tested = Future()
            tested.set_result((report, "ok"))
            options = gather.Options(thorough=False, require_gpu=False, all_reduce=True, timeout=60)
            rank = gather._Rank(launch, options, gather._Clock(options.timeout))
            rank.test(tested)
            return rank.conclude(reports.append)

        with ThreadPoolExecutor(len(places)) as pool:
            assert all(pool.map(run_one, range(len(places))))
        (report,) = reports
        return report, [used[number] for number in range(len(places))]

    return run_all


def warnings(report):
    return [found["message"] for found in report["findings"] if found["code"] == "all_reduce"]


PAIR = [gpu(0, "GPU-a"), gpu(1, "GPU-b")]
SLICES = [gpu(0, "MIG-x", "GPU-a"), gpu(1, "MIG-y", "GPU-a")]


@pytest.mark.parametrize(
    ("places", "indices"),
    [
        ([("n0", PAIR)] * 2, [0, 1]),
        ([("n0", [gpu(0, "GPU-a")]), ("n0", [gpu(0, "GPU-b")])], [0, 0]),
        ([("n0", [gpu(0, None)]), ("n1", [gpu(0, None)])], [0, 0]),
    ],
    ids=["one node", "each sees only its own", "two nodes without UUIDs"],
)
def test_ranks_with_a_gpu_each_use_nccl(run, places, indices):
    report, used = run(*places)
    assert (report["all_reduce"], used) == ({"backend": "nccl", "ok": True}, indices)
    assert not warnings(report) and "untested" not in report["message"]


@pytest.mark.parametrize(
    ("places", "reason"),
    [
        ([("n0", PAIR)] * 3, "the 3 ranks have 2 GPUs, and NCCL refuses"),
        ([("n0", PAIR), ("container", PAIR)], "the 2 ranks have 1 GPU,"),
        ([("n0", SLICES)] * 2, "the 2 ranks have 1 GPU,"),
        ([("n0", [gpu(0, None)])] * 2, "the 2 ranks have 1 GPU,"),
        ([("n0", PAIR), ("n1", [])], "CUDA is verified on only 1 of the 2 ranks"),
    ],
    ids=["too many ranks", "one GPU under two names", "MIG", "no UUID", "a node without a GPU"],
)
def test_other_ranks_use_gloo_and_the_report_says_why(run, places, reason):
    report, used = run(*places)
    assert (report["all_reduce"], set(used)) == ({"backend": "gloo", "ok": True}, {None})
    (warning,) = warnings(report)
    assert reason in warning
    assert report["message"].endswith("The all-reduce over gloo is right. NCCL is untested.")


def test_without_any_gpu_gloo_needs_no_warning(run):
    report, used = run(("n0", []), ("n0", []))
    assert (report["all_reduce"]["backend"], used, warnings(report)) == ("gloo", [None, None], [])
