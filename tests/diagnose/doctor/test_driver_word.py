"""Where there is a GPU, the driver loads each binary, and its word counts over the headers."""

import json

import pytest
import torch

from tests.support.helpers import python


@pytest.fixture
def ask(workshop, doctor, tmp_path):
    def run(archs, *args, **variables):
        binary = workshop.library(tmp_path / "ext.so", archs=archs)
        verdict = doctor(binary, *args, gpus=[86], **variables)
        return verdict, verdict["extensions"][0]["runs"]["8.6"]

    return run


def test_it_confirms_the_headers(ask):
    verdict, runs = ask(["9.0"])
    assert "The driver confirms it: CUDA_ERROR_NO_BINARY_FOR_GPU" in verdict.said("arch_missing")
    assert (verdict.codes(), runs) == (["arch_missing"], "no")


@pytest.mark.parametrize(
    ("variables", "code"),
    [({"FAKE_LOAD": "209"}, "arch_missing"), ({"FAKE_SECOND_KERNEL": "200"}, "unreadable")],
)
def test_it_refuses_what_the_headers_allow(ask, variables, code):
    verdict, runs = ask(["8.6"], **variables)
    assert (verdict.codes(), runs) == ([code], "no")
    assert "the driver refuses 1 of its 1 parts on GPU 0" in verdict.said(code)


def test_it_loads_what_the_headers_rule_out(ask):
    verdict, runs = ask(["9.0"], FAKE_LOAD="0")
    assert (verdict.codes(), runs) == ([], "native")


@pytest.mark.parametrize("kind", ["whole", "before-11.4"])
def test_a_part_for_other_gpus_alone_is_no_fault(ask, kind):
    verdict, runs = ask(["8.6", "9.0a"], kind=kind)
    assert (verdict.codes(), verdict.said("driver"), runs) == ([], "", "native")


@pytest.mark.parametrize("variable", ["FAKE_CONTEXT_FAULT", "FAKE_LOAD"])
def test_a_full_gpu_is_no_fault_of_the_binary_and_is_said(ask, variable):
    verdict, runs = ask(["8.6"], **{variable: "2"})
    assert (verdict.codes(), runs) == ([], "native")
    assert "did not load every binary (CUDA error 2" in verdict.said("driver")


def test_it_is_not_asked_about_another_machine(ask):
    assert ask(["8.6"], "--gpu", "8.6", FAKE_LOAD="209")[0].codes() == []


@pytest.mark.hardware
def test_the_real_driver(workshop, tmp_path):
    own = "{}.{}".format(*torch.cuda.get_device_capability())
    other = "8.0" if own.startswith("7") else "7.5"
    for archs, runs in (([own], "native"), ([other], "no"), ([own, other], "partly")):
        binary = workshop.library(tmp_path / f"{runs}.so", archs=archs)
        report = json.loads(python("-m", "gridkit", "doctor", "--json", binary).stdout)
        assert report["extensions"][0]["runs"][own] == runs
        said = " ".join(finding["message"] for finding in report["findings"])
        assert ("The driver confirms" in said, "did not load" in said) == (runs != "native", False)
