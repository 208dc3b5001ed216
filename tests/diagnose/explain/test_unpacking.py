import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import tracemalloc
import zipfile

import pytest

from gridkit.base.findings import UsageError
from gridkit.cli import main
from gridkit.diagnose.explain import unpacking
from gridkit.diagnose.explain.engine import explain

ERROR = "nvcc fatal   : Unsupported gpu architecture 'compute_120'\n"
LOG = f"Building wheel\n{ERROR}".encode()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", method) as out:
        for name, content in files.items():
            out.writestr(name, content)
    return archive.getvalue()


def tarred(content):
    archive, member = io.BytesIO(), tarfile.TarInfo("build.log")
    member.size = len(content)
    with tarfile.open(fileobj=archive, mode="w:gz") as out:
        out.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def notebook(*outputs, **options):
    """The first cell only talks about an error."""
    cells = [{"cell_type": "markdown", "source": ["Torch not compiled with CUDA enabled"]}]
    cells += [{"cell_type": "code", "outputs": [output]} for output in outputs]
    return json.dumps({"cells": cells, "nbformat": 4}, **options)


PRINTED = {"output_type": "stream", "text": ["Building wheel\n", ERROR]}


def found(data):
    return [(finding.code, finding.subject) for finding, _ in explain(io.BytesIO(data)).findings]


@pytest.mark.parametrize(
    ("data", "subject"),
    [
        (gzip.compress(LOG), "line 2"),
        (gzip.compress(LOG[:20]) + gzip.compress(LOG[20:]), "line 2"),
        (gzip.compress(LOG.decode().encode("utf-16")), "line 2"),
        (tarred(LOG), "line 2"),
        (zipped({"ok.txt": b"fine", "build/3_pip.txt": LOG}), "build/3_pip.txt, line 2"),
        (zipped({"0_job.txt": LOG, "job/3_step.txt": LOG}), "0_job.txt, line 2"),
        (zipped({"_C.so": b"invalid device function", "a.gz": gzip.compress(LOG)}), "a.gz, line 2"),
        (notebook(PRINTED).encode(), "cell 2, line 2"),
        (notebook(PRINTED, indent=1).encode("utf-8-sig"), "cell 2, line 2"),
        (notebook({"text": LOG.decode()}).encode("utf-16"), "cell 2, line 2"),
        (notebook({"text": "ok"}, {"data": {"text/plain": [ERROR]}}).encode(), "cell 3, line 1"),
        (notebook({"traceback": ["---", f"\x1b[0;31m{ERROR}"]}).encode(), "cell 2, line 2"),
        (zipped({"a.ipynb": notebook(PRINTED)}), "a.ipynb, cell 2, line 2"),
        (b'{"metadata": 1}\n' + ERROR.encode(), "line 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_log_is_found_and_the_place_named(data, subject):
    assert found(data) == [("toolkit_cannot_target", subject)]


def test_one_jobs_success_does_not_excuse_another():
    logs = {"a.txt": "k.cu(3): error: expected a ';'\n", "b.txt": "\n\nSuccessfully installed ops"}
    assert found(zipped(logs)) == [("source_or_headers", "a.txt, line 1")]


def test_a_zip_comes_through_a_pipe():
    command = [sys.executable, "-m", "gridkit", "explain", "--json"]
    done = subprocess.run(command, input=zipped({"a.txt": LOG}), capture_output=True, check=False)
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["place"], finding["line_number"]) == (1, "a.txt", 2)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (gzip.compress(LOG)[:-12], "cannot be read"),
        (zipped({"a.txt": LOG})[:-30], "cannot be read"),
        (zipped({"a.txt": LOG}, zipfile.ZIP_BZIP2), "deflate"),
        (zipped({"ops/_C.so": b""}), "gridkit doctor"),
        (lzma.compress(LOG), "found xz"),
        (gzip.compress(gzip.compress(gzip.compress(gzip.compress(LOG)))), "within each other"),
        (notebook(PRINTED).encode()[:-40], "ends in cell 2"),
        (gzip.compress(bytes(10**6 + 1)), "at most 1 MB"),
        (zipped({"a": bytes(600_000), "b": bytes(600_000)}), "at most 1 MB"),
        (zipped({name: gzip.compress(bytes(600_000)) for name in "ab"}), "at most 1 MB"),
        (zipped(dict.fromkeys("abcd", b"")), "at most 3 files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_large_archive_is_refused(data, words, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(unpacking, "MOST_UNPACKED", 10**6)
    monkeypatch.setattr(unpacking, "MOST_FILES", 3)
    with pytest.raises(UsageError, match=words):
        found(data)
    (tmp_path / "log").write_bytes(data)
    assert main(["explain", str(tmp_path / "log")]) == 2
    assert words in capsys.readouterr().err


def test_a_notebook_full_of_pictures_is_read_in_bounded_memory():
    pictures = [{"data": {"image/png": "A" * 100_000}}] * 300
    stream = io.BytesIO(gzip.compress(notebook(*pictures, PRINTED).encode(), 1))
    tracemalloc.start()
    try:
        ((finding, _),) = explain(stream).findings
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
    assert finding.subject == "cell 302, line 2"
