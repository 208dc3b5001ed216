"""`gridkit cache`, and through it every way in which a download can end."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from gridkit.cli import main
from gridkit.toolchain import parts
from tests.support.channel import CUDA, Channel
from tests.support.projects import write

FILL = (sys.executable, "-m", "gridkit", "cache", "fill", "cuda-12.4")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my cache"))
    monkeypatch.delenv("GRIDKIT_FETCH", raising=False)
    return tmp_path / "my cache/gridkit"


@pytest.fixture
def channel(tmp_path, cache, monkeypatch):
    with Channel(tmp_path / "a mirror") as server:
        monkeypatch.setenv("GRIDKIT_CONDA_MIRROR", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.may_answer.set()
        server.shutdown()


def start(*command):
    # A shell's background job ignores Ctrl-C, and its children would inherit that.
    command = "env", "--default-signal=INT", *command
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def start_and_hold(channel):
    channel.may_answer.clear()
    fill = start(*FILL)
    assert channel.is_asked.wait(60)
    return fill


def folders(cache):
    return sorted(path.name for path in cache.glob("toolchains/*") if path.is_dir())


def assert_whole(cache):
    assert folders(cache) == [parts.folder(CUDA).name]
    assert len(list(parts.folder(CUDA).glob("share/*"))) == 5


def test_a_fetch_says_what_and_how_much_and_is_not_repeated(channel, cache, capsys, monkeypatch):
    monkeypatch.setenv("GRIDKIT_CONDA_MIRROR", str(channel.folder))
    assert main(["cache", "fill", "cuda-12.4"]) == 0
    assert "fetching CUDA 12.4 (1 MB) from GRIDKIT_CONDA_MIRROR" in capsys.readouterr().err
    assert_whole(cache)
    monkeypatch.setenv("GRIDKIT_CONDA_MIRROR", str(channel.folder / "gone"))
    assert main(["cache", "fill", "cuda-12.4"]) == 0
    assert parts.cached(os.environ) == {CUDA}


def test_the_terminal_is_told_where_pip_hides_both_streams(channel):
    hidden = f"{shlex.join(FILL)} >/dev/null 2>&1"
    on_a_terminal = "import pty, sys; pty.spawn(['sh', '-c', sys.argv[1]])"
    command = [sys.executable, "-c", on_a_terminal, hidden]
    env = os.environ | {"TERM": "xterm"}
    shown = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, env=env)
    assert "gridkit: fetching CUDA 12.4 (1 MB)" in shown
    assert "\x1b[" in shown  # The bar.


def test_without_a_network_the_printed_command_fills_the_cache(channel, cache, capsys, monkeypatch):
    with monkeypatch.context() as patch, Channel(channel.folder.with_name("closed")) as closed:
        closed.shutdown()
        closed.server_close()
        patch.setenv("GRIDKIT_CONDA_MIRROR", closed.url)
        assert main(["cache", "fill", "cuda-12.4"]) == 1
    error = capsys.readouterr().err
    assert "could not be fetched" in error and "Check that GRIDKIT_CONDA_MIRROR" in error
    assert folders(cache) == []
    assert main(shlex.split(error.rpartition(": gridkit ")[2])) == 0
    assert_whole(cache)


def test_a_damaged_package_leaves_nothing(channel, cache):
    package = channel.folder / "noarch/cuda-cccl-12.4-0.tar.bz2"
    package.write_bytes((channel.folder / "noarch/cuda-version-12.4-0.tar.bz2").read_bytes())
    assert main(["cache", "fill", "cuda-12.4"]) == 1
    assert folders(cache) == []


def test_a_full_disk_is_named_and_leaves_nothing(channel, cache):
    cache.mkdir(parents=True)
    place = shlex.quote(str(cache))
    mount = f"mount -t tmpfs -o size=500k none {place}"
    if subprocess.run(["unshare", "-rm", "sh", "-c", mount], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    script = f"{mount}; {shlex.join(FILL)}; echo status $?; ls -A {place}/toolchains"
    output = start("unshare", "-rm", "sh", "-c", script).communicate()[0]
    assert "The disk is full" in output
    assert output.endswith("status 1\n")


def test_a_cache_that_cannot_be_written_is_named(channel, cache, capsys):
    cache.parent.write_text("a file")
    assert main(["cache", "fill", "cuda-12.4"]) == 1
    assert "XDG_CACHE_HOME" in capsys.readouterr().err


def test_ctrl_c_leaves_nothing(channel, cache):
    fill = start_and_hold(channel)
    fill.send_signal(signal.SIGINT)
    assert "Traceback" not in fill.communicate(timeout=60)[0]
    assert (fill.returncode, folders(cache)) == (130, [])


def test_what_a_killed_install_left_is_not_used(channel, cache):
    fill = start_and_hold(channel)
    fill.kill()
    fill.communicate()
    assert folders(cache) and not parts.cached(os.environ)
    channel.may_answer.set()
    assert main(["cache", "fill", "cuda-12.4"]) == 0
    assert_whole(cache)


def test_two_at_once_download_once_and_clearing_spares_them(channel, cache):
    first = start_and_hold(channel)
    second = start(*FILL)
    assert "waiting for another install" in second.stdout.readline()
    assert main(["cache", "clear"]) == 0
    channel.may_answer.set()
    for fill in (first, second):
        output = fill.communicate(timeout=60)[0]
        assert fill.returncode == 0, output
    assert len(channel.downloads) == 5
    assert_whole(cache)


def test_a_slow_line_is_waited_for_and_a_silent_one_is_not(channel, cache, monkeypatch, capsys):
    monkeypatch.setenv("GRIDKIT_FETCH_TIMEOUT", "2")
    channel.may_answer.clear()
    assert main(["cache", "fill", "cuda-12.4"]) == 1
    assert "silent for 2 s" in capsys.readouterr().err
    channel.may_answer.set()
    channel.seconds_for_the_index = 4
    assert main(["cache", "fill", "cuda-12.4"]) == 0
    assert_whole(cache)


def test_this_machines_driver_has_no_say_in_a_fetch(channel, cache, fake_driver):
    index = json.loads((channel.folder / "noarch/repodata.json").read_text())
    index["packages"]["cuda-version-12.4-0.tar.bz2"]["constrains"] = ["__cuda >=12"]
    (channel.folder / "noarch/repodata.json").write_text(json.dumps(index))
    subprocess.run(
        FILL, env=fake_driver.env(cuda=11080, GRIDKIT_CONDA_MIRROR=channel.url), check=True
    )
    assert_whole(cache)


def test_only_what_gridkit_made_is_listed_and_cleared(cache, tmp_path, capsys):
    def report(*words):
        assert main(["cache", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert report()["entries"] == []
    digest, log = "0123456789abcdef", "install-20270101-120000-abcd_123.log"
    ours = [
        f"builds/{digest}/8.6-cuda13.0-{digest}/cuda.so",
        f"logs/{log}",
        f"objects/{digest}.partial/objects/a.o",
        f"toolchains/gcc-12-x86_64/{parts.MANIFEST}",
    ]
    theirs = [
        *(".git/HEAD", "src/mine.py", "logs/training.log", "builds/a/cuda.so"),
        *(f"builds/{digest[::-1]}/notes", "toolchains/cuda-12.4-mine/bin/nvcc"),
        f"../../elsewhere/{digest}/gridkit_prelude.h",
    ]
    write(cache, dict.fromkeys(ours + theirs, "1000" * 250))
    (cache / "repairs").symlink_to(tmp_path / "elsewhere")
    (cache / f"objects/{digest}.partial/inputs").symlink_to(tmp_path / "elsewhere")
    (cache / f"objects/{digest[::-1]}.partial").symlink_to(tmp_path / "elsewhere")
    assert len(report()["entries"]) == len(ours)
    assert report("clear", "logs")["deleted"] == [{"kind": "logs", "name": log, "bytes": 1000}]
    assert str(cache / "src") in report("clear")["left_alone"]
    assert [name for name in ours + theirs if (cache / name).exists()] == theirs


@pytest.mark.parametrize("words", [["clear", ".."], ["fill"], ["fill", "cuda-11.8"]])
def test_a_wrong_name_is_refused_with_the_right_ones(cache, capsys, words):
    assert main(["cache", *words]) == 2
    assert "expected some of" in capsys.readouterr().err


def test_filling_obeys_the_ban(channel, monkeypatch):
    monkeypatch.setenv("GRIDKIT_FETCH", "0")
    assert main(["cache", "fill", "cuda-12.4"]) == 2
    assert not channel.downloads
