"""Builds examples/extension for real."""

import json
import os
import shutil

import pytest

from gridkit.system.binary import fatbin

pytestmark = pytest.mark.slow


def test_gridkit_install_builds_an_ordinary_project_despite_the_traps(place):
    place.plain("CUDAExtension", "softclip/csrc/softclip.cpp", "softclip/csrc/softclip_cuda.cu")
    assert place.install("--dry-run", "--gpu=8.6")["plan"]["arch_list"] == "8.6+PTX"
    assert not (place.folder / "cache").exists()
    report = place.install("--gpu=8.6", "--", "--no-compile")
    assert report["installed"], report
    (binary,) = place.site.glob("softclip/_C*.so")
    assert fatbin.read(binary).to_json() == {"cubins": ["8.6"], "ptx": ["8.6"]}
    used = place.run(
        "-c", "import torch, softclip; print(softclip.softclip(torch.ones(())).item())"
    )
    assert used.stdout == "0.5\n"


@pytest.mark.parametrize(
    ("source", "code", "words"),
    [
        ("#include <absent/header.h>", "source_or_headers", "absent/header.h"),
        ("namespace at { void gone(); } void use() { at::gone(); }", "torch_abi", "at::gone()"),
        ("void lost(); void use() { lost(); }", "system_library", "lost()"),
        ('#include <a.h>\nextern "C" void PyInit_other() {}', "system_library", "PyInit__C"),
        ("// setup.py leaves the .cu file out", "cpu_only_build", "left them all out"),
    ],
)
def test_a_failure_installs_nothing_and_names_the_cause(place, source, code, words):
    (place.project / "small.cpp").write_text(source)
    (place.project / "external").mkdir()
    (place.project / "external/a.h").touch()
    place.plain("CppExtension", "small.cpp")
    if code != "cpu_only_build":
        shutil.rmtree(place.project / "softclip/csrc")
    report = place.install("--gpu=8.6")
    assert [f["code"] for f in report["findings"] if f["severity"] == "error"] == [code]
    assert words in json.dumps(report["findings"])
    assert "<its source>" not in json.dumps(report["findings"])
    assert os.path.getsize(report["log"]) > 1000


def test_build_extension_runs_the_authors_selftest(place):
    pip = ("-m", "pip", "install", "-v", "--no-build-isolation", "--no-deps", place.project)
    result = place.run(*pip, TORCH_CUDA_ARCH_LIST="80, 90")
    assert result.returncode == 0, result.stderr[-3000:]
    assert "against the reference" in result.stdout + result.stderr
    (binary,) = place.site.glob("softclip/_C*.so")
    assert fatbin.read(binary).to_json() == {"cubins": ["8.0", "9.0"], "ptx": []}


def test_a_failed_selftest_fails_the_install(place):
    for name in ("softclip.cpp", "softclip_cuda.cu"):
        (place.project / "softclip/csrc" / name).write_text(
            "__global__ void k() {}" * name.endswith("cu")
        )
    (place.project / "softclip/__init__.py").write_text("")
    (place.project / "softclip/selftest.py").write_text(
        "def main():\n    raise SystemExit('off by one')"
    )
    result = place.run("-m", "pip", "install", "--no-build-isolation", "--no-deps", place.project)
    assert result.returncode != 0
    for words in ("off by one", "GRIDKIT_SELFTEST=0"):
        assert words in result.stdout + result.stderr
    assert not (place.site / "softclip").exists()
