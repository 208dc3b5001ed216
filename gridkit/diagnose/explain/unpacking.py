"""Finds the logs in a file as people have it: plain, a saved notebook, gzip or zip."""

import contextlib
import gzip
import io
import re
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import IO

import webencodings

from gridkit.base import archives
from gridkit.base.findings import Code, Finding, UsageError
from gridkit.diagnose.explain import notebook, reader

MOST_UNPACKED = 250 * 10**6  # Bytes, of all the layers of an archive together.
MOST_FILES = 10_000
_MOST_LAYERS = 3
_GIVE_ONE_LOG = "Unpack it, and give the log of the job that failed. A plain log may have any size."

_GZIP, _ZIP = b"\x1f\x8b\x08", (b"PK\x03\x04", b"PK\x05\x06")
_OTHER_ARCHIVES = {
    b"\xfd7zXZ": "xz",
    b"BZh91AY": "bzip2",
    b"(\xb5/\xfd": "zstd",
    b"7z\xbc\xaf": "7z",
}
# Build artifacts lie beside the logs, and hold the text of every error that they can raise.
_NO_LOG = re.compile(r"/$|\.(so[.\d]*|pyd|dll|o|obj|a|lib|whl|pyc?|c|cc|cpp|cu|cuh|h|hpp)$")


@dataclass(frozen=True)
class Log:
    """Its blocks, in UTF-8, must be read before the next log is asked for."""

    place: tuple[str, ...]  # The file in the archive, or the notebook's cell.
    blocks: Iterable[bytes]


def _refusal(place: tuple[str, ...], message: str, fix: str) -> UsageError:
    return UsageError(Finding.error(Code.UNREADABLE, ", ".join(place) or "the log", message, fix))


def _blocks(stream: io.BufferedIOBase | IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(reader.PIECE), b"")


def _too_large() -> UsageError:
    message = (
        f"expected an archive that unpacks to at most {MOST_UNPACKED // 10**6} MB, found more."
    )
    return _refusal((), message, _GIVE_ONE_LOG)


@contextlib.contextmanager
def _stored(blocks: Iterable[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        for block in blocks:
            file.write(block)
            if file.tell() > MOST_UNPACKED:
                raise _too_large()
        file.seek(0)
        yield file


class _Unpacker:
    """Opens archives, and holds all of them together to the limits."""

    def __init__(self) -> None:
        self._bytes = 0
        self._files = 0

    def logs(self, blocks: Iterator[bytes], place: tuple[str, ...], layers: int) -> Iterator[Log]:
        head = next(blocks, b"")
        blocks = chain([head], blocks)
        for signature, kind in _OTHER_ARCHIVES.items():
            if head.startswith(signature):
                message = f"expected text, a notebook, gzip or zip, found {kind}."
                raise _refusal(place, message, "Unpack it first.")
        if not head.startswith((_GZIP, *_ZIP)):
            yield from _text_logs(blocks, place)
            return
        if layers == _MOST_LAYERS:
            message = f"expected at most {_MOST_LAYERS} archives within each other, found more."
            raise _refusal(place, message, "Unpack it first.")
        try:
            # A zip is read from its end, and a pipe cannot be.
            with _stored(blocks) as archive:
                unpack = self._gzip if head.startswith(_GZIP) else self._zip
                yield from unpack(archive, place, layers + 1)
        except UsageError:
            raise
        except archives.DAMAGE as error:
            fix = "Download it again, or unpack what can be read and give that."
            raise _refusal(place, f"the archive cannot be read: {error}.", fix) from None

    def _gzip(self, archive: IO[bytes], place: tuple[str, ...], layers: int) -> Iterator[Log]:
        # gzip states no size that can be trusted. Unpacking it first refuses a large one quickly.
        with _stored(self._counted(gzip.GzipFile(fileobj=archive, mode="rb"))) as content:
            yield from self.logs(_blocks(content), place, layers)

    def _zip(self, archive: IO[bytes], place: tuple[str, ...], layers: int) -> Iterator[Log]:
        with archives.opened(archive) as zipped:
            members = [
                member for member in zipped.infolist() if not _NO_LOG.search(member.filename)
            ]
            if not members:
                message = "expected logs in the archive, found none."
                raise _refusal(place, message, "For a wheel or a binary, use `gridkit doctor`.")
            # zipfile reads no more than the size that a member states.
            self._count(sum(member.file_size for member in members), len(members))
            for member in members:
                if not archives.is_bounded(member):
                    raise zipfile.BadZipFile(f"{member.filename} is not compressed by deflate")
                with zipped.open(member) as content:
                    yield from self.logs(_blocks(content), (*place, member.filename), layers)

    def _counted(self, content: gzip.GzipFile) -> Iterator[bytes]:
        for block in _blocks(content):
            self._count(len(block), files=0)
            yield block

    def _count(self, size: int, files: int) -> None:
        self._bytes += size
        self._files += files
        if self._bytes > MOST_UNPACKED:
            raise _too_large()
        if self._files > MOST_FILES:
            message = f"expected an archive of at most {MOST_FILES:,} files, found {self._files:,}."
            raise _refusal((), message, _GIVE_ONE_LOG)


def _text_logs(blocks: Iterator[bytes], place: tuple[str, ...]) -> Iterator[Log]:
    decoded, _ = webencodings.iter_decode(blocks, "utf-8", errors="replace")
    head = next(decoded, "")
    text = (block.encode() for block in chain([head], decoded))
    if not notebook.starts_one(head):
        yield Log(place, text)
        return
    for number, output in notebook.outputs(text):
        yield Log((*place, f"cell {number}"), output)


def logs(stream: IO[bytes]) -> Iterator[Log]:
    return _Unpacker().logs(_blocks(stream), (), 0)
