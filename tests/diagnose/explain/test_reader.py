import codecs
import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridkit.cli import main
from gridkit.diagnose.explain import reader
from gridkit.diagnose.explain.engine import explain
from tests.diagnose.explain.examples import EXAMPLES

# An example of each rule, without the symbols, whose demangling starts a process.
_BY_RULE = {rule: text for rule, text, _ in EXAMPLES if text.isascii()}
LINES = [text for text in _BY_RULE.values() if "symbol" not in text.lower()]
LOG = "Nvidia driver version: 470.182.03\n" + "".join(f"{text}\n\n" for text in LINES)


def answer(data):
    return explain(io.BytesIO(data)).to_json()


def prefixed(prefix):
    return "".join(f"{prefix}{line}\n" for line in LOG.splitlines()).encode()


FORMS = {
    "crlf": LOG.replace("\n", "\r\n").encode(),
    "cr": LOG.replace("\n", "\r").encode(),
    "bom": codecs.BOM_UTF8 + LOG.encode(),
    "powershell": LOG.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + LOG.encode("utf-16-be"),
    "colour": LOG.replace("error", "\x1b[01;31m\x1b[Kerror\x1b[m\x1b[K").encode(),
    "no-break spaces": LOG.replace(" ", "\u00a0").encode(),
    "pip": prefixed("      "),
    "ci": prefixed("2026-01-02T03:04:05.678Z "),
    "rank": prefixed("[12:00:01] [rank3]:  "),
    "srun": prefixed(" 12: "),
    "docker": prefixed("#12 3.456 "),
    "not utf-8": b"\xff\xfa " + prefixed("\0").replace(b"\0", b"\xe9 "),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_answer(form):
    expected = answer(LOG.encode())
    assert len(expected["findings"]) > 30
    assert answer(FORMS[form]) == expected


@settings(max_examples=15)
@given(size=st.integers(1, 300), form=st.sampled_from(["crlf", "colour", "powershell"]))
def test_the_answer_does_not_depend_on_where_pieces_end(monkeypatch, size, form):
    data = FORMS[form]
    expected = answer(data)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "PIECE", size)
        assert answer(data) == expected


@settings(max_examples=200)
@given(st.lists(st.binary(max_size=20) | st.sampled_from([line.encode() for line in LINES])))
def test_any_bytes_give_findings_that_point_into_the_log(parts):
    data = b"not an archive " + b"".join(parts)
    for finding in json.loads(json.dumps(answer(data)))["findings"]:
        assert 1 <= finding["line_number"] <= len(data)
        assert finding["fix"]


def test_one_endless_line_is_read_in_bounded_memory():
    stream = io.BytesIO(b"x" * (30 * reader.PIECE - 9) + b" Killed signal terminated program")
    tracemalloc.start()
    try:
        ((finding, _),) = explain(stream).findings
        assert tracemalloc.get_traced_memory()[1] < 12 * reader.PIECE
    finally:
        tracemalloc.stop()
    assert finding.code == "build_process"


def test_the_command(tmp_path, capsys, monkeypatch):
    (log := tmp_path / "build.log").write_text("[/red]\x07\x9b2J Not compiled with GPU support")
    assert main(["explain", str(log)]) == 1
    assert r"> [/red]\x07\x9b2J Not compiled" in capsys.readouterr().out
    monkeypatch.setattr(
        "sys.stdin", io.TextIOWrapper(io.BytesIO(b"CUDA runtime version: 12.1\nKeyError: 3"))
    )
    assert main(["explain", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {
        "schema": 1,
        "versions": {"nvcc": "12.1"},
        "findings": [],
        "unexplained": {"line": "KeyError: 3", "line_number": 2},
    }
    log.write_text("KeyError: 3")
    assert main(["explain", str(log)]) == 0
    assert "line 1. Its cause is unknown.\n  > KeyError: 3" in capsys.readouterr().out
    assert main(["explain", str(tmp_path)]) == 2


def test_an_empty_log_is_not_called_clean(tmp_path, capsys):
    (log := tmp_path / "build.log").write_text(" \n")
    assert main(["explain", str(log)]) == 0
    assert "2>&1" in capsys.readouterr().out
