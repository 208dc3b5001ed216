"""`gridkit rebuild` and GRIDKIT_REBUILD, on staged installations and a fake driver.

Except in the slow test, ninja is a stand-in that hands over the emulator, labelled as device code.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gridkit.build import kit, store
from gridkit.system.binary import fatbin
from tests.emulator import building
from tests.support.helpers import OBJECTS, ROOT, real_toolkit
from tests.support.installation import stage, stage_rebuild
from tests.support.samples import assert_sample

STAND_IN = """
import os, shutil, sys
if "rebuild" in sys.orig_argv or "_rebuild()" in "".join(sys.orig_argv[:3]):
    from gridkit.build import ninja, rebuild
    from gridkit.toolchain.facts import Facts, Settings
    from tests.support.machines import gcc, toolkit

    def build(libraries, folder, jobs):
        with open(os.environ["COMPILED"], "a") as log:
            print(*[library.name for library in libraries], file=log)
        shutil.copy(os.environ["PRODUCT"], folder / "cuda.so")

    def observe(env, machine):
        tools = {"toolkits": (toolkit("13.0"),), "compiler": gcc(11), "host_compilers": (gcc(11),)}
        return Facts(Settings.read(env), machine, **tools)

    ninja.build, rebuild.observe = build, observe
"""

FIRST_USE = """
from gridkit.native import binaries
from gridkit.system.machine import driver
print(binaries.cuda(driver.detect().gpus[0]).__file__)
"""


class Node:
    """It has a 9.0 GPU, and a gridkit that was built for 8.6."""

    def __init__(self, folder, fake_driver, cuda=True):
        self.folder, self.fake_driver = folder, fake_driver
        emulator = building.build("plain")[0]
        self.package = stage(folder / "my site", emulator if cuda else None, cubins=[86])
        kit.pack(ROOT / "csrc", self.package)
        self.product = stage(folder / "product", emulator, cubins=[90], ptx=[90]) / "cuda.so"
        (folder / "my site/sitecustomize.py").write_text(STAND_IN)
        self.cache = folder / "my cache"
        self.shelf = store.shelf(self.package, {"XDG_CACHE_HOME": str(self.cache)})

    def start(self, *command, gpus=(90,), **variables):
        settings = {
            "PYTHONPATH": os.pathsep.join([str(self.package.parent), str(ROOT)]),
            "XDG_CACHE_HOME": str(self.cache),
            "COMPILED": str(self.folder / "compiled"),
            "PRODUCT": str(self.product),
        }
        env = self.fake_driver.env(*gpus, **settings | variables)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=env, cwd=self.folder, **pipes)

    def run(self, *command, **options):
        process = self.start(*command, **options)
        stdout, stderr = process.communicate(timeout=900)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def report(self, *words, **options):
        done = self.run(sys.executable, "-m", "gridkit", *words, "--json", **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, json.loads(done.stdout or "null")

    def first_use(self, **options):
        return self.run(sys.executable, "-c", FIRST_USE, **options)

    @property
    def compiled(self):
        log = self.folder / "compiled"
        return log.read_text().splitlines() if log.exists() else []

    @property
    def kept(self):
        return sorted(self.cache.rglob("cuda.so"))


@pytest.fixture
def node(tmp_path, fake_driver):
    return Node(tmp_path, fake_driver)


@pytest.mark.parametrize("cuda", [True, False], ids=["for another GPU", "for the CPU"])
def test_the_pasted_fix_cures_the_loader_and_the_doctor(tmp_path, fake_driver, cuda):
    node = Node(tmp_path, fake_driver, cuda)
    fix = node.first_use().stderr.splitlines()[-1].removeprefix("Fix: Rebuild: ")
    assert fix.endswith("gridkit rebuild --gpu 9.0") and not node.cache.exists()
    status, report = node.report("doctor", node.package)
    assert (status, report["findings"][0]["fix"]) == (1, f"Rebuild: {fix}")

    left_in_the_shell = {"TORCH_CUDA_ARCH_LIST": "8.6", "GRIDKIT_CUDA": "0"}
    done = node.run("sh", "-c", fix, GRIDKIT_SELFTEST=str(int(cuda)), **left_in_the_shell)
    assert_sample("rebuilding.md", "rebuild", done.stdout)
    assert ("The CPU kernels pass" if cuda else "Skipped") in done.stdout
    (binary,) = node.kept
    assert node.first_use().stdout == f"{binary}\n"
    status, report = node.report("doctor", node.package)
    assert (status, report["findings"]) == (0, [])
    assert {item["path"]: item["runs"] for item in report["extensions"]}[str(binary)] == {
        "9.0": "native"
    }

    status, report = node.report("rebuild", GRIDKIT_SELFTEST="0")
    assert (status, report["compiled"], report["builds"][0]["path"]) == (0, False, str(binary))
    assert node.compiled == ["cuda.so"]


def test_nothing_is_kept_that_fails_the_audit_or_the_selftest(node):
    status, report = node.report("rebuild", "--gpu", "8.0")
    assert (status, report["ok"], report["findings"][0]["subject"]) == (1, False, "audit")
    status, report = node.report("rebuild", GRIDKIT_EMULATOR_FAULT="wrong")
    assert (status, report["findings"][0]["code"], node.kept) == (1, "wrong_result", [])


def test_a_build_without_its_selftest_says_so_and_is_made_again_by_the_next(node):
    status, report = node.report("rebuild", GRIDKIT_EMULATOR_FAULT="wrong", GRIDKIT_SELFTEST="0")
    assert (status, report["builds"][0]["selftest"]["cuda"]) == (0, "skipped")
    assert node.report("rebuild", PRODUCT=str(node.package / "cuda.so"))[0] == 1
    assert len(node.compiled) == 2


def test_gpu_builds_for_another_machine_and_force_compiles_again(node):
    for flags in ([], [], ["--force"]):
        assert (
            node.report("rebuild", "--gpu", "sm_90", *flags, gpus=[75], GRIDKIT_SELFTEST="0")[0]
            == 0
        )
    assert len(node.compiled) == 2


def test_wrong_usage_and_an_unwritable_cache_are_refused_before_compiling(node):
    assert node.report("rebuild", "--gpu", "volt")[0] == 2
    assert node.report("rebuild", GRIDKIT_CUDA="0")[0] == 2
    node.cache.write_text("not a folder")
    status, report = node.report("rebuild")
    assert (status, node.compiled) == (1, [])
    assert "XDG_CACHE_HOME" in report["findings"][0]["fix"]


def test_changed_sources_are_refused(node):
    (node.package / "csrc/bindings.cpp").write_text("")
    status, report = node.report("rebuild")
    assert (status, report["findings"][0]["code"], node.compiled) == (1, "not_installed", [])


def test_a_damaged_entry_is_reported_and_replaced(node):
    entry = stage_rebuild(node.folder / "old", node.shelf, building.build("plain")[0], [90])
    entry.binary.write_bytes(entry.binary.read_bytes()[:-1])
    assert "needs code for 9.0" in node.first_use().stderr
    findings = node.report("doctor", node.package)[1]["findings"]
    assert [finding["code"] for finding in findings] == ["arch_missing", "unreadable"]
    assert node.report("rebuild", GRIDKIT_SELFTEST="0")[0] == 0
    assert len(node.kept) == 1 and not entry.folder.exists()


def test_the_selftest_names_the_binary_of_each_gpu(node):
    entry = stage_rebuild(node.folder / "old", node.shelf, building.build("plain")[0], [90])
    report = node.report("selftest", gpus=[90, 86])[1]
    assert report["build"]["plan"]["arch_list"] == "9.0"
    assert report["binaries"] == [
        {"gpu": 0, "path": str(entry.binary), "rebuilt": True},
        {"gpu": 1, "path": str(node.package / "cuda.so"), "rebuilt": False},
    ]
    assert [f for f in report["findings"] if f["subject"] == "gridkit"] == []


@pytest.mark.parametrize("fault", [False, True])
def test_at_first_use_one_rank_compiles_for_all(node, fault):
    variables = {"GRIDKIT_REBUILD": "1", "GRIDKIT_SELFTEST": "0"}
    if fault:
        variables["PRODUCT"] = str(node.package / "cuda.so")
    with store.locked(node.shelf / "first-use"):
        ranks = [node.start(sys.executable, "-c", FIRST_USE, **variables) for _ in range(3)]
        for rank in ranks:
            assert "waiting" in rank.stderr.readline()
    outputs = [rank.communicate(timeout=300) for rank in ranks]
    assert node.compiled == ["cuda.so"]
    if fault:
        assert all("the plan was 9.0+PTX" in stderr for _, stderr in outputs) and not node.kept
    else:
        assert [stdout for stdout, _ in outputs] == [f"{node.kept[0]}\n"] * 3


@pytest.mark.slow
def test_a_real_rebuild_needs_no_checkout_and_leaves_the_installation_alone(node):
    real_toolkit()
    site = node.package.parent
    (site / "sitecustomize.py").unlink()
    shutil.copytree(ROOT / "gridkit", site / "gridkit")
    before = {path: path.stat().st_mtime_ns for path in site.rglob("*")}
    # The fake driver launches no kernel, so a self-test would fail.
    variables = {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1", "GRIDKIT_SELFTEST": "0"}
    status, report = node.report("rebuild", GRIDKIT_BUILD_DIR=OBJECTS, **variables)
    assert (status, report["compiled"]) == (0, True), report
    binary = Path(report["builds"][0]["path"])
    assert fatbin.read(binary).to_json() == {"cubins": ["9.0", "9.0a"], "ptx": ["9.0"]}
    assert node.first_use(**variables).stdout == f"{binary}\n"
    assert {path: path.stat().st_mtime_ns for path in site.rglob("*")} == before
