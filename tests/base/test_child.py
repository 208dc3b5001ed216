import os
import signal
import time

from gridkit.base import child


def finishes(tell):
    tell("first", 1)
    print("text without an end of line", end="", flush=True)
    return b"x" * 2**20


def crashes(tell):
    tell("first", 1)
    tell("second", 2)
    print("early\n  goodbye\n", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(tell):
    tell("waiting", None)
    time.sleep(99)


def test_a_large_result_arrives_whatever_is_printed():
    ending = child.run(finishes, 60)
    assert (ending.finished, ending.hung, ending.value) == (True, False, b"x" * 2**20)


def test_a_crash_leaves_the_last_step_its_value_and_the_last_words():
    ending = child.run(crashes, 60)
    assert (ending.finished, ending.hung, ending.step, ending.value) == (False, False, "second", 2)
    assert ending.last_words == " Its last words: goodbye"


def test_a_child_that_is_stopped_counts_as_hung():
    assert child.run(hangs, 60, stop=lambda: True).hung


def test_an_entry_is_read_only_once_it_is_whole(tmp_path):
    with open(tmp_path / "journal", "w+b") as file:
        journal = child._Journal(file.fileno())
        journal.write(child._Entry("first", 1))
        journal.write(child._Entry("second", 2))
        file.truncate(os.path.getsize(file.name) - 1)
        assert [entry.step for entry in journal.new_entries()] == ["first"]
