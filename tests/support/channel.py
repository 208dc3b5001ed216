"""A tiny conda channel on this machine, with the packages of CUDA 12.4 and nothing in them."""

import hashlib
import io
import json
import os
import tarfile
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import rattler

from gridkit.system.machine.releases import Version
from gridkit.toolchain.fetching import layout
from gridkit.toolchain.parts import Cuda

CUDA = Cuda(Version(12, 4))


def _write_package(folder, name):
    index = {"name": name, "version": "12.4", "build": "0", "build_number": 0, "depends": []}
    payload = f"share/{name}"
    paths = {"paths_version": 1, "paths": [{"_path": payload, "path_type": "hardlink"}]}
    files = {
        "info/index.json": json.dumps(index).encode(),
        "info/paths.json": json.dumps(paths).encode(),
        payload: os.urandom(200_000),
    }
    path = folder / f"{name}-12.4-0.tar.bz2"
    with tarfile.open(path, "w:bz2") as archive:
        for inside, data in files.items():
            member = tarfile.TarInfo(inside)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    data = path.read_bytes()
    return path.name, index | {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.endswith(".tar.bz2"):
            self.server.downloads.append(self.path)
            self.server.is_asked.set()
            self.server.may_answer.wait()
        super().do_GET()

    def copyfile(self, source, destination):
        data = source.read()
        is_index = self.path.endswith("noarch/repodata.json")
        for piece in range(20):
            destination.write(data[len(data) * piece // 20 : len(data) * (piece + 1) // 20])
            time.sleep(self.server.seconds_for_the_index / 20 * is_index)

    def log_message(self, *args):
        pass


class Channel(ThreadingHTTPServer):
    """It holds packages back while `may_answer` is clear."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=str(folder)))
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.downloads, self.is_asked, self.may_answer = [], threading.Event(), threading.Event()
        self.may_answer.set()
        self.seconds_for_the_index = 0
        for subdir in ("noarch", str(rattler.Subdir.current())):
            (folder / subdir).mkdir(parents=True)
            (folder / subdir / "repodata.json").write_text('{"packages": {}}')
        names = [spec.partition("=")[0] for spec in layout.packages(CUDA)]
        packages = dict(_write_package(folder / "noarch", name) for name in names)
        (folder / "noarch/repodata.json").write_text(json.dumps({"packages": packages}))
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # Tests kill clients.
