"""Small installed packages and wheels, and a look at what Python itself makes of them."""

import json
import subprocess
import sys
import sysconfig
import zipfile

SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
OLD_SUFFIX = SUFFIX.replace(f"-3{sys.version_info.minor}", "-38")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def _with_metadata(name, version, files, requires="", **more):
    info = f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += f"Requires-Dist: {requires}\n" if requires else ""
    files = files | {f"{info}/{file}": text for file, text in more.items()}
    files |= {
        f"{info}/METADATA": metadata,
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{file},,\n" for file in files)}


def install(site, name, files, version="1.0", requires="", editable=None):
    more = {"INSTALLER": "pip\n"}
    if editable:
        origin = {"url": editable.as_uri(), "dir_info": {"editable": True}}
        more["direct_url.json"] = json.dumps(origin)
    write(site, _with_metadata(name, version, files, requires, **more))


def wheel(path, files, requires=""):
    name, version = path.name.split("-")[:2]
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in _with_metadata(name, version, files, requires).items():
            archive.writestr(member, content)
    return path


def module_source(name, more=""):
    """A real module that needs no headers: the zeros are the fields of a PyModuleDef."""
    return f"""extern "C" void* PyModuleDef_Init(void*);
    static const void* definition[16] = {{(void*)1, 0, 0, 0, 0, "{name}"}};
    extern "C" void* PyInit_{name}() {{ return PyModuleDef_Init(definition); }}
    {more}"""


def import_error(env, module, before="true"):
    """The last line of what the environment's Python says, after the shell command `before`."""
    script = f'{before} && "$0" -c "import {module}"'
    command = ["bash", "-c", script, env / "bin/python"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stderr.strip().rpartition("\n")[2] if result.returncode else ""


def command_of(finding):
    return finding["fix"].partition(": ")[2]
