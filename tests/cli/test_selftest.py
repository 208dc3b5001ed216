import json

import pytest
import torch

from tests.emulator import building
from tests.support.helpers import python
from tests.support.installation import stage
from tests.support.samples import assert_sample


def selftest(env, package, *flags):
    result = python("-m", "gridkit.selftest", *flags, env=env | {"PYTHONPATH": str(package.parent)})
    assert "Traceback" not in result.stderr
    return result.returncode, json.loads(result.stdout) if "--json" in flags else result.stdout


@pytest.fixture
def package(tmp_path):
    return stage(tmp_path, building.build("plain")[0], cubins=[75, 80])


def test_no_gpu_passes_and_repeats_the_build(fake_driver, package):
    status, text = selftest(fake_driver.env(), package)
    assert status == 0
    for words in ("Built for:", "At install:", "cubic_feature_sampling", "Tolerance", "untested"):
        assert words in text
    assert "\x1b" not in text
    assert_sample("selftest.md", "passing-selftest", text)


def test_hidden_gpus_fail_only_when_one_is_required(fake_driver, package):
    env = fake_driver.env(86, CUDA_VISIBLE_DEVICES="")
    status, report = selftest(env, package, "--json", "--require-gpu")
    assert (status, report["schema"], report["cuda"], report["ok"]) == (1, 1, "no-gpu", False)
    assert "CUDA_VISIBLE_DEVICES hides" in report["message"]
    assert all(check["ok"] for check in report["checks"])


def test_a_cpu_only_build_says_so_beside_a_gpu(fake_driver, tmp_path):
    status, report = selftest(fake_driver.env(86), stage(tmp_path), "--json")
    assert (status, report["cuda"]) == (0, "not-built")
    assert report["findings"][0]["fix"].endswith("gridkit rebuild --gpu 8.6")


def test_a_gpu_that_cannot_be_used_fails_with_every_cause(fake_driver, package):
    status, report = selftest(fake_driver.env(90, cuda=12040), package, "--json")
    assert (status, report["cuda"]) == (1, "failed")
    causes = [(finding["code"], finding["subject"].split()[0]) for finding in report["findings"]]
    of_torch = "driver" if torch.version.cuda else "cpu_only_build"
    assert causes == [("arch_missing", "gridkit"), ("driver", "gridkit"), (of_torch, "torch")]
    assert "needs code for 9.0, and the binary holds cubins for 7.5;8.0" in str(report["findings"])


def test_a_broken_driver_with_a_gpu_fails_and_names_are_not_markup(fake_driver, package):
    status, text = selftest(fake_driver.env(90, fault=803), package)
    assert status == 1
    assert "does not match the kernel module" in text
    assert "Fake [bold] GPU 90" in text


def test_binaries_of_other_sources_are_refused(fake_driver, package):
    record = json.loads((package / "build.json").read_text())
    (package / "build.json").write_text(json.dumps(record | {"source_hash": "0"}))
    status, report = selftest(fake_driver.env(), package, "--json")
    assert status == 1
    assert "built from other sources" in report["findings"][0]["message"]


@pytest.mark.slow
def test_thorough(fake_driver, package):
    status, report = selftest(fake_driver.env(), package, "--json", "--thorough")
    assert (status, report["findings"]) == (0, [])
