import json
import shutil
import zipfile

import pytest

from gridkit.diagnose.doctor.judge_machine import judge_machine
from gridkit.diagnose.doctor.observe import Observed, Tools
from gridkit.system.python.interpreter import Python
from gridkit.system.python.torch_build import TorchBuild
from tests.support.machines import driver, gcc, toolkit, version

DECLARED = "#include <string>\nnamespace c10 { struct Error { Error(std::string); }; }\n"
DEFINED = DECLARED + "c10::Error::Error(std::string) {}"
USED = DECLARED + 'void use() { c10::Error("x"); }'


class Project:
    def __init__(self, workshop, folder, **torch):
        self.workshop, self.python = workshop, ("--python", folder / "env")
        self.site = workshop.environment(folder / "env", source=DEFINED, **torch)
        self.elsewhere = folder / "my libs"

    def extension(self, name="ops/_C.so", source=USED, archs=("8.0",), needs=(), flags=()):
        libraries = [self.workshop.library(self.elsewhere / library) for library in needs]
        flags = [self.site / "torch/lib/libc10.so", *libraries, *flags]
        return self.workshop.library(self.site / name, source, archs, flags)


@pytest.fixture
def project(workshop, tmp_path):
    return Project(workshop, tmp_path)


def test_a_healthy_environment_has_no_error_and_no_warning(project, doctor, workshop):
    project.extension()
    project.extension("ops/cpu_half.so", 'const char* why = "Not compiled with GPU support";', ())
    workshop.library(project.site / "plain/fast.so")
    (project.site / "plain/libc.so").write_text("/* GNU ld script */")
    verdict = doctor(*project.python, gpus=[86])
    assert (verdict.codes(), verdict.codes("warning")) == ([], [])
    assert [(e["package"], e["runs"]["8.6"]) for e in verdict["extensions"]] == [
        ("ops", "native"),
        ("ops", "cpu-only"),
    ]


def test_another_abi_is_found_by_its_symbols(project, doctor):
    project.extension(flags=["-D_GLIBCXX_USE_CXX11_ABI=0"])
    verdict = doctor("ops", *project.python, "--gpu=8.0")
    assert verdict.codes() == ["torch_abi"]
    assert "torch 2.6.0 lacks: c10::Error::Error(std::string)." in verdict.said("torch_abi")


def test_the_real_torch_exports_what_its_own_headers_declare(workshop, doctor, tmp_path):
    source = "namespace at { int get_num_threads(); int gone(); }\nint f() { return at::%s(); }"
    fine, stale = (
        workshop.library(tmp_path / f"{n}.so", source % n) for n in ("get_num_threads", "gone")
    )
    assert doctor(fine).codes() == []
    assert "lacks: at::gone()." in doctor(stale).said("torch_abi")


def test_the_runtime_is_compared_only_for_what_links_torch(workshop, doctor, tmp_path):
    project = Project(workshop, tmp_path, cuda="10.1")
    project.extension(archs=(), needs=["libcudart.so.10.0"])
    workshop.library(project.site / "other/alone.so", archs=["8.0"])
    verdict = doctor("ops", "other", *project.python)
    assert verdict.codes() == ["cuda_version_mismatch"]
    assert "built with CUDA 10.0, and torch 2.6.0 with CUDA 10.1" in verdict.said(
        "cuda_version_mismatch"
    )


def test_a_missing_library_is_found_elsewhere_or_on_the_path(project, doctor):
    project.extension(needs=["libcusparse.so.0", "libcuda.so.1"])
    shutil.copytree(project.elsewhere, copies := project.site / "my nvidia/lib")
    (copies / "libcuda.so.1").unlink()
    verdict = doctor("ops", *project.python, "--gpu=8.0")
    assert verdict.codes() == ["system_library"]
    assert f"export LD_LIBRARY_PATH='{copies}'" in verdict.said("system_library")
    assert doctor("ops", *project.python, "--gpu=8.0", LD_LIBRARY_PATH=str(copies)).codes() == []


def test_a_library_that_is_too_old_gives_both_versions(project, doctor, workshop, tmp_path):
    def library(*versions):
        (script := tmp_path / "versions").write_text("".join(f"{v} {{ *; }};" for v in versions))
        flags = [f"-Wl,--version-script={script}"]
        return workshop.library(project.elsewhere / "libsystem.so.6", "void call() {}", flags=flags)

    flags = [library("GLIBC_2.32"), f"-Wl,-rpath,{project.elsewhere}"]
    project.extension(source="void call(); void use() { call(); }", flags=flags)
    assert doctor("ops", *project.python).codes() == []
    library("GLIBC_2.28", "GLIBC_2.9")
    said = doctor("ops", *project.python).said("system_library")
    assert "needs GLIBC_2.32" in said
    assert "goes up to GLIBC_2.28" in said


def test_cpu_only_builds(workshop, doctor, tmp_path):
    project = Project(workshop, tmp_path, cuda=None)
    project.extension(needs=["libtorch_cuda.so", "libcudart.so.13"])
    project.extension("halved/_C.so", 'const char* why = "Not compiled with gpu";', ())
    verdict = doctor(*project.python, gpus=[80])
    assert verdict.codes() == ["cpu_only_build"] * 3
    for words in ("torch 2.6.0: is a CPU build", "needs torch's CUDA libraries", "without CUDA"):
        assert words in verdict.said("cpu_only_build")


def test_eggs_and_editable_projects_are_found(project, doctor, tmp_path):
    built = project.extension()
    with zipfile.ZipFile(project.site / "gridding-2.1-py3.egg", "w") as egg:
        egg.write(built, "gridding.so")
    (project.site / "easy-install.pth").write_text("./gridding-2.1-py3.egg\n")
    for folder in ("my ops", "build/lib"):
        (tmp_path / "src" / folder).mkdir(parents=True)
        shutil.copy(built, tmp_path / "src" / folder)
    built.unlink()
    (info := project.site / "my_ops-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: My.Ops\n")
    origin = {"url": (tmp_path / "src").as_uri(), "dir_info": {"editable": True}}
    (info / "direct_url.json").write_text(json.dumps(origin))
    everything = doctor(*project.python, "--gpu=9.0")
    assert [item["package"] for item in everything["extensions"]] == ["My.Ops", "gridding"]
    assert (
        doctor("my-ops", "gridding", *project.python, "--gpu=9.0").codes() == ["arch_missing"] * 2
    )


def test_the_cache_of_just_in_time_builds(project, doctor, tmp_path):
    cache, tag = tmp_path / "cache/torch_extensions", project.site.parent.name[6:].replace(".", "")
    built = project.extension()
    for folder in (f"py{tag}_cu130/my op", "py38_cu111/op"):
        (cache / folder).mkdir(parents=True)
        shutil.copy(built, cache / folder)
    built.unlink()
    (lock := cache / f"py{tag}_cu130/my op/lock").touch()
    verdict = doctor(*project.python, gpus=[90])
    assert (verdict.codes(), verdict.codes("warning")) == (["arch_missing"], ["build_process"])
    assert f"rm -r '{lock.parent}'" in verdict.said("arch_missing")
    assert f"rm '{lock}'" in verdict.said("build_process")


def test_a_broken_driver_names_the_library_that_was_loaded(project, doctor, fake_driver):
    verdict = doctor(*project.python, gpus=[86], fault=804)
    assert verdict.codes() == ["driver"]
    assert f"{fake_driver.folder}/whole/libcuda.so.1: CUDA error 804" in verdict.said("driver")


@pytest.mark.parametrize(
    ("gpus", "cuda", "toolkits", "env", "code", "words"),
    [
        ([86], "11.4", ["12.1"], {}, "driver", "Upgrade the driver to 525"),
        ([86], "13.0", ["13.0", "12.4"], {}, "cuda_version_mismatch", "CUDA_HOME=/opt/cuda-12.4"),
        ([120], "13.0", ["12.4"], {}, "toolkit_cannot_target", "CUDA 12.8 or later"),
        ([86], "13.0", ["12.4"], {"TORCH_CUDA_ARCH_LIST": "8.0,86"}, "arch_request", "'8.0;8.6'"),
        ([86], "13.0", ["12.4"], {"TORCH_CUDA_ARCH_LIST": "Volta 10.1"}, "arch_request", "7.0+PTX"),
        ([86], "13.0", ["12.4"], {"TORCH_CUDA_ARCH_LIST": "7.5"}, "arch_request", "Add 8.6"),
        ([86], "13.0", ["12.4"], {"TORCH_CUDA_ARCH_LIST": "gtx"}, "arch_request", "'gtx'"),
        ([86], "13.0", ["12.4"], {"LD_LIBRARY_PATH": "/cuda/stubs"}, "driver", "/cuda/stubs"),
    ],
)
def test_the_machine(tmp_path, gpus, cuda, toolkits, env, code, words):
    python = Python(tmp_path, version("3.11"), (), TorchBuild("2.1", version("12.1")))
    tools = Tools((gcc(11),), tuple(map(toolkit, toolkits)))
    (finding,) = judge_machine(Observed(python, driver(*gpus, cuda=cuda), True, env), tools)
    assert (finding.code, words in str(finding)) == (code, True)


def test_a_torch_without_code_for_the_gpus_is_one_error(project, doctor, workshop):
    for name in ("libtorch_cuda.so", "libtorch_cuda_linalg.so"):
        workshop.library(project.site / "torch/lib" / name, archs=["8.0"])
    for targets in ([], ["torch"]):
        verdict = doctor(*targets, *project.python, "--gpu=7.0,7.5,8.6", "--driver=13.0")
        assert verdict.codes() == ["arch_missing"]
        said = verdict.said("arch_missing")
        assert "torch 2.6.0: cannot run on the 7.0 GPU and the 7.5 GPU" in said
        assert f"{project.python[1]}/bin/python -m pip install torch==2.6.0+cu126" in said
