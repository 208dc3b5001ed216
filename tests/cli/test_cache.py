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
    assert output.endswith(f"status 1\n.{parts.folder(CUDA).name}.lock\n")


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


def test_every_kind_is_listed_and_cleared_and_links_are_not_followed(cache, tmp_path, capsys):
    def report(*words):
        assert main(["cache", *words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    assert report()["entries"] == []
    for name in ("builds/a/cuda.so", "logs/one.log", "other/b", "../../mine/data"):
        (cache / name).parent.mkdir(parents=True)
        (cache / name).write_bytes(bytes(1000))
    (cache / "other/link").symlink_to(tmp_path / "mine")
    assert [entry["name"] for entry in report()["entries"]] == ["a", "one.log", "b", "link"]
    assert report("clear", "logs")["deleted"] == [
        {"kind": "logs", "name": "one.log", "bytes": 1000}
    ]
    assert len(report("clear")["deleted"]) == 3
    assert report()["entries"] == []
    assert (tmp_path / "mine/data").exists()


@pytest.mark.parametrize("words", [["clear", ".."], ["fill"], ["fill", "cuda-11.8"]])
def test_a_wrong_name_is_refused_with_the_right_ones(cache, capsys, words):
    assert main(["cache", *words]) == 2
    assert "expected some of" in capsys.readouterr().err


def test_filling_obeys_the_ban(channel, monkeypatch):
    monkeypatch.setenv("GRIDKIT_FETCH", "0")
    assert main(["cache", "fill", "cuda-12.4"]) == 2
    assert not channel.downloads
