import subprocess
import zipfile
from pathlib import Path

import pytest

from gridkit.cli import main
from tests.support.helpers import real_toolkit


@pytest.mark.parametrize(
    ("built", "gpu", "driver", "runs", "errors"),
    [
        (["8.0"], "8.9", "580", "native", []),
        (["8.0"], "9.0", "580", "no", ["arch_missing"]),
        (["8.0"], "8.7", "580", "no", ["arch_missing"]),
        (["8.0"], "8.0", "550.54.14", "no", ["driver"]),
        (["8.0+PTX"], "12.1", "620", "ptx", []),
        (["8.0+PTX"], "7.5", "620", "no", ["arch_missing"]),
        (["8.0+PTX"], "12.0", "12.8", "no", ["ptx_too_new", "driver"]),
        (["9.0a+PTX"], "10.0", "620", "no", ["arch_missing"]),
        (["10.0f"], "10.3", "580", "native", []),
        (["8.0;9.0", "8.0"], "9.0", "580", "partly", ["arch_missing"]),
        (["8.0;9.0", "9.0a+PTX"], "8.6", "580", "native", []),
    ],
)
def test_real_binaries(workshop, doctor, tmp_path, built, gpu, driver, runs, errors):
    binary = workshop.library(tmp_path / "ext.so", archs=built)
    verdict = doctor(binary, "--gpu", gpu, "--driver", driver)
    assert (verdict.codes(), verdict.codes("warning")) == (errors, [])
    assert verdict["extensions"][0]["runs"] == {gpu: runs}


def test_one_error_for_each_gpu_and_the_local_driver_is_ignored(workshop, doctor, tmp_path):
    binary = workshop.library(tmp_path / "ext.so", archs=["9.0a+PTX", "8.0"])
    verdict = doctor(binary, "--gpu", "sm_75, 8.6", "--gpu=12.0", gpus=[86], fault="crash")
    assert verdict.codes() == ["arch_missing"] * 2
    assert "none was judged" in verdict.said("driver")
    assert "with CUDA 12.8 or later: " in verdict.said("arch_missing")
    assert "gridkit install <its source> --gpu '7.5;8.6;12.0'" in verdict.said("arch_missing")
    (extension,) = verdict["extensions"]
    assert (extension["path"], extension["cubins"], extension["ptx"]) == (
        str(binary),
        ["8.0", "9.0a"],
        ["9.0a"],
    )


def test_the_blank_cubin_that_nvcc_links_in_is_no_part(workshop, doctor, tmp_path):
    link = [real_toolkit().nvcc, "-shared", workshop.kernel("9.0"), "-o", tmp_path / "ext.so"]
    subprocess.run([*link, f"-L{Path(real_toolkit().cudart).parent}"], check=True)
    (extension,) = doctor(tmp_path / "ext.so", "--gpu=9.0")["extensions"]
    assert (extension["cubins"], extension["runs"]) == (["9.0"], {"9.0": "native"})


def test_local_gpus_of_one_kind_give_one_error(workshop, doctor, tmp_path):
    verdict = doctor(workshop.library(tmp_path / "ext.so", archs=["8.0"]), gpus=[90, 90, 86])
    assert verdict.codes() == ["arch_missing"]
    assert "Fake [bold] GPU 90" in verdict.said("arch_missing")


def test_a_wheel_and_a_folder(workshop, doctor, tmp_path):
    helper = workshop.library(tmp_path / "tree/ops.libs/libhelper.so.1")
    flags = [helper, "-Wl,-rpath,$ORIGIN/../ops.libs"]
    binary = workshop.library(tmp_path / "tree/ops/_C.so", archs=["8.0"], flags=flags)
    wheel = tmp_path / "ops-1.0-cp311-cp311-linux_x86_64.whl"
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in (helper, binary):
            archive.write(path, path.relative_to(tmp_path / "tree"))
    verdict = doctor(wheel, tmp_path / "tree", "--gpu", "9.0")
    assert verdict.codes() == ["arch_missing"] * 2
    found = [(item["path"], item["package"]) for item in verdict["extensions"]]
    assert found == [(f"{wheel}/ops/_C.so", "ops"), (str(binary), None)]


def test_a_hostile_name_is_printed_as_text(workshop, tmp_path, capsys):
    binary = workshop.library(tmp_path / "ext.so", archs=["8.0"])
    binary = binary.rename(tmp_path / "[red]\x1b[2J\n\udcff.so")
    assert main(["doctor", str(binary), "--gpu", "9.0"]) == 1
    text = capsys.readouterr().out
    assert r"[red]\x1b[2J\n\udcff.so" in text
    assert "CANNOT RUN" in text


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--gpu", "a100"], "'a100'"),
        (["--gpu", "8.5"], "'8.5'"),
        (["--gpu", "89.0"], "'89.0'"),
        (["--gpu", ""], "names no GPU"),
        (["--driver", "new"], "found 'new'"),
        (["--python", "/bin/true", "x"], "expected a Python"),
        (["nunpy", "--gpu=8.0"], "Did you mean numpy?"),
    ],
)
def test_wrong_usage(args, words, capsys):
    assert main(["doctor", "--json", *args]) == 2
    printed = capsys.readouterr()
    assert (printed.out, words in printed.err) == ("", True)
