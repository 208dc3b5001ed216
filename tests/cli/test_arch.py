import json

import pytest

from tests.support.helpers import python, real_toolkit


def arch(env, *flags):
    return python("-m", "gridkit", "arch", *flags, env=env)


def test_the_list_stands_alone_on_standard_output(fake_driver):
    result = arch(fake_driver.env(90, 80, 86, 80))
    assert (result.returncode, result.stdout) == (0, "8.0;8.6;9.0+PTX\n")


def test_no_gpu_gives_the_portable_list_even_if_the_driver_crashes(fake_driver):
    result = arch(fake_driver.env(fault="crash", GRIDKIT_CUDA="0"))
    assert result.returncode == 0
    assert "7.5;8.0;8.6;9.0" in result.stdout
    assert "crashed" in result.stderr


def test_an_entry_that_torch_rejects_gets_a_warning(fake_driver):
    result = arch(fake_driver.env(86, TORCH_CUDA_ARCH_LIST="120f, sm_86"))
    assert result.stdout == "8.6;12.0f\n"
    assert "12.0f: torch.utils.cpp_extension rejects" in result.stderr


@pytest.mark.parametrize(("known", "warns"), [("'10.0'", True), ("'10.0', '10.7'", False)])
def test_the_installed_torch_decides_what_is_rejected(fake_driver, tmp_path, known, warns):
    (tmp_path / "torch/utils").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").write_text("import os; os.abort()")
    (tmp_path / "torch/utils/cpp_extension.py").write_text(f"supported_arches = [{known}]")
    result = arch(fake_driver.env(107, TORCH_CUDA_ARCH_LIST="Rubin", PYTHONPATH=str(tmp_path)))
    assert result.stdout == "10.7+PTX\n"
    assert ("10.7+PTX: torch.utils.cpp_extension rejects" in result.stderr) == warns


def test_a_bad_entry_is_wrong_usage(fake_driver):
    result = arch(fake_driver.env(TORCH_CUDA_ARCH_LIST="8.6;rtx"))
    assert (result.returncode, result.stdout) == (2, "")
    assert "'rtx'" in result.stderr


def test_json_has_the_machine_and_the_reasons(fake_driver):
    toolkit = real_toolkit()
    report = json.loads(arch(fake_driver.env(89, CUDA_HOME=toolkit.home), "--json").stdout)
    assert (report["schema"], report["arch_list"]) == (1, "8.9+PTX")
    assert report["reasons"] == {"8.9+PTX": "GPU 0 (Fake [bold] GPU 89, 8.9)"}
    assert report["gpus"][0]["capability"] == "8.9"
    assert report["driver"]["cuda"] == "13.9"
    assert report["toolkit"]["nvcc"] == toolkit.nvcc


def test_the_commands_load_neither_torch_nor_a_binary():
    code = "import sys, gridkit.cli; gridkit.cli.main(['arch']); print(*sys.modules)"
    loaded = python("-c", code).stdout.split()
    assert "gridkit.system.machine.driver" in loaded
    assert not [name for name in loaded if name.startswith(("torch", "_gridkit_native"))]
