"""The tutorials work as they are written."""

import re
import shlex
import sysconfig

import numpy as np
import pytest
import torch

from tests.support.helpers import ROOT
from tests.support.samples import (
    README,
    assert_excerpt,
    assert_sample,
    python_blocks,
    read_sample,
)
from tests.support.workplace import Workplace

UNET, EXTENSION = "tutorials/unet.md", "tutorials/old-extension.md"


def run_unet(folder, monkeypatch, *replacements):
    monkeypatch.chdir(folder)
    np.save("scan.npy", np.random.default_rng(0).random((300, 4)) + 5e6)
    code = "\n".join(python_blocks(UNET))
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    names = {"__name__": "tutorial"}
    exec(compile(code, UNET, "exec"), names)
    assert np.load("labels.npy").shape == (300,)
    return names


def test_the_unet_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    names = run_unet(tmp_path, monkeypatch)
    printed = capsys.readouterr().out
    shares = [int(share) for share in re.findall(r"(\d+)% right", printed)]
    assert len(shares) == 4 and min(shares) > 90
    assert printed.endswith("\n0 replays\n")

    # The last step, on scans with other origins and a lost point.
    for origin in (0, 5e6):
        points, labels = names["make_scan"]()
        scan = points.double().numpy() + origin
        scan[5] = np.nan
        np.save("scan.npy", scan)
        exec(read_sample(UNET, "own"), names)
        found = np.load("labels.npy")
        assert found[5] == -1 and (found == labels.numpy()).mean() > 0.9


@pytest.mark.gpu
def test_the_unet_is_replayed_from_the_third_call(tmp_path, monkeypatch, capsys):
    """On small scans, as a simulated GPU is slow."""
    run_unet(
        tmp_path,
        monkeypatch,
        ("count=1000", "count=10"),
        ("range(40)", "range(2)"),
        ("range(6)", "range(1)"),
        ("(1000, 900, 950, 800)", "(20, 18, 19, 16)"),
    )
    assert capsys.readouterr().out.endswith("\n2 replays\n")


@pytest.mark.slow
@pytest.mark.parametrize("build_of_torch", ["cuda", "cpu"])
def test_the_old_extension_is_repaired_checked_and_mended(build_of_torch, tmp_path, fake_driver):
    if build_of_torch == "cpu" and torch.version.cuda:
        pytest.skip("needs a CPU build of torch")
    place = Workplace(tmp_path, fake_driver)
    (tmp_path / "square").mkdir()
    for name in ("setup.py", "square.cpp", "kernel.cu"):
        (tmp_path / "square" / name).write_text(read_sample(EXTENSION, name))
    command = shlex.split(read_sample(EXTENSION, "command"))

    if build_of_torch == "cuda":
        done = place.run("-m", *command, "--gpu", "8.6")
        assert done.returncode == 0, done.stdout + done.stderr
        assert_sample(EXTENSION, "installed", done.stdout)
        assert_excerpt(README, "repaired", done.stdout)
    else:
        place.see(ROOT, sysconfig.get_path("purelib"))
        done = place.run("-m", *command)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "warning [cpu_only_build]" in done.stdout and "no device code" in done.stdout

    (tmp_path / "check.py").write_text("\n".join(python_blocks(EXTENSION)[1:]))
    checked = place.run("check.py")
    assert checked.stdout.endswith("\nTrue\n"), checked.stdout + checked.stderr
    assert_sample(EXTENSION, "checked", checked.stdout.removesuffix("True\n"))
