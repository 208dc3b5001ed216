"""Tiny projects for `gridkit install`. They include no header of torch, so they build fast."""

import functools
import json
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

PYTHON_ONLY = "from setuptools import setup\nsetup(name='toy', version='1', py_modules=['toy'])\n"
SETUP = """import os
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension
{first}
setup(name="toy", version="1", ext_modules={extensions}, {more}
      cmdclass={{"build_ext": BuildExtension}})
"""


def module(name, value="1", first=""):
    """The source of a compiled module whose V is `value`."""
    return f"""#include <Python.h>
{first}
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "{name}", 0, -1}};
PyMODINIT_FUNC PyInit_{name}() {{
  PyObject* made = PyModule_Create(&definition);
  PyModule_AddIntConstant(made, "V", {value});
  return made;
}}
"""


def kernel(name, body="*x = 1;"):
    return module(name, first=f"__global__ void fill(float* x) {{\n{body}\n}}")


def setup_py(extensions, first="", more=""):
    return SETUP.format(extensions=extensions, first=first, more=more)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def commit(folder):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "test"]):
        subprocess.run(["git", *words], cwd=folder, check=True)


def gridkit(place, command, *words, status=0, **variables):
    """The report of a command, for a GPU of capability 8.6 unless it names its own."""
    gpu = [] if any(str(word).startswith("--gpu") for word in words) else ["--gpu=8.6"]
    done = place.run("-m", "gridkit", command, "--json", *gpu, *words, **variables)
    assert "Traceback" not in done.stderr
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) | {"printed": done.stdout + done.stderr}


def value_of(place, name):
    done = place.run("-c", f"import {name}; print({name}.V)")
    assert done.returncode == 0, done.stderr
    return int(done.stdout)


def said(report, severity):
    found = [f for f in report["findings"] if f["severity"] == severity]
    return "\n".join("{subject}: {message} {line} {fix}".format(**{"line": ""} | f) for f in found)


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


def serve(folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Quiet, directory=folder))
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    return server
