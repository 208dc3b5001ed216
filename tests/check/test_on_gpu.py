"""Each kind of failure that public extensions have shown on a GPU."""

import threading

import pytest
import torch

from gridkit.testing import check_op

pytestmark = pytest.mark.gpu

PROGRAM = """
class Grouping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert x.is_contiguous()
        return planted.ignores_strides(x)

    @staticmethod
    def backward(ctx, grad):
        return planted.ignores_strides(grad)

x = torch.randn(6, 5, device="cuda", requires_grad=True)
Grouping.apply(x).T.contiguous().square().sum().backward()
x = x.detach()
for name in "sound ignores_strides asserts divides exits loses_the_context fails_to_launch".split():
    getattr(planted, name)(x)
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):
    planted.ignores_the_stream(x)
"""


def test_the_command(check):
    report = check(PROGRAM)
    assert report.causes == {
        "Grouping": {"gradient_strides": "as_it_runs"},
        "planted.ignores_the_stream": {"stream": "as_it_runs"},
        "planted.fails_to_launch": {"call": "as_it_runs"},
        "planted.ignores_strides": {"input_strides": "other_inputs"},
        "planted.divides": {"empty": "crashes"},
        "planted.exits": {"empty": "crashes"},
        "planted.loses_the_context": {"input_strides": "crashes"},
    }
    assert "illegal memory access" in report.about("planted.loses_the_context")["message"]


@pytest.mark.parametrize(
    ("name", "failed"),
    [
        ("sound", set()),
        ("asserts", set()),
        ("for_cuda_alone", set()),
        ("ignores_strides", {"layout"}),
        ("ignores_the_stream", {"stream"}),
        ("loses_the_context", {"layout"}),
        ("divides", {"empty"}),
        ("exits", {"empty"}),
        ("fails_to_launch", {"values"}),
    ],
)
def test_check_op_fails_only_the_trials_of_the_fault(planted, name, failed):
    report = check_op(getattr(planted, name), (torch.randn(6, 5, device="cuda"),))
    assert ({failure.check for failure in report.failures}, report.notes) == (failed, ()), report
    assert torch.ones(1, device="cuda").item() == 1


def test_an_operator_of_a_library_is_sent(planted):
    report = check_op(torch.ops.planted.flat, (torch.randn(6, 5, device="cuda"),), checks="layout")
    assert (report.ok, report.notes) == (False, ())


def test_what_cannot_be_sent_runs_here_and_the_report_says_so(monkeypatch):
    x, lock = torch.randn(6, 5, device="cuda"), threading.Lock()
    report = check_op(lambda x: x * bool(lock), (x,), checks="repeat")
    assert report.ok and "ran in the caller's process" in str(report)

    # Another process would check torch's own function.
    monkeypatch.setattr(torch, "sin", lambda x: x + torch.empty_like(x).fill_(x.stride(0)))
    report = check_op(lambda x: torch.sin(x), (x,), checks="layout")
    assert not report.ok and "other results there" in report.notes[0]
