"""What `gridkit install` makes of its arguments, before anything compiles."""

import subprocess

import pytest

from gridkit.base.findings import UsageError
from gridkit.extensions.install import pins, submodules, targets
from gridkit.extensions.install.order import Order
from tests.support.projects import PYTHON_ONLY, commit, setup_py, write

EXTENSION = setup_py('[CUDAExtension("a", ["a.cu"])]')


def wanted(*given, editables=(), files=()):
    return targets.wanted(Order(""), list(map(str, given)), editables, list(map(str, files)))


def relative(found, root):
    return [order.target.removeprefix(f"{root}/") for order in found.orders]


def test_a_repository_is_searched_but_for_examples_and_environments(tmp_path):
    files = {
        f"{place}/setup.py": EXTENSION for place in ("libs/b", "libs/a", "examples/c", "env/d")
    }
    files |= {"env/pyvenv.cfg": "", "plain/setup.py": PYTHON_ONLY, "pyproject.toml": "[tool.ruff]"}
    files |= {"cython/setup.py": "setup(ext_modules=cythonize('a.pyx'))"}
    files |= {"mc/pyproject.toml": "[build-system]\nrequires = ['scikit-build-core']"}
    files |= {"mc/CMakeLists.txt": "find_package(Torch)", "ops/jit.py": "cpp_extension.load()"}
    found = wanted(write(tmp_path, files), tmp_path / "libs/a/setup.py")
    assert relative(found, tmp_path) == ["libs/a", "libs/b", "mc"]
    notes = " ".join(map(str, found.notes))
    assert "ops/jit.py" in notes and "cython" in notes


def test_a_setup_py_names_its_project_alone(tmp_path):
    write(tmp_path, {"setup.py": EXTENSION, "inner/setup.py": EXTENSION})
    assert len(wanted(tmp_path).orders) == 2
    assert len(wanted(tmp_path / "setup.py").orders) == 1
    assert wanted(f"{tmp_path}[a, b]").orders[0].extras == ("a", "b")


def test_of_a_roots_own_lists_only_the_sources_are_taken(tmp_path):
    lines = "numpy==1.19\ngit+https://example.com/a.git\nb @ git+https://example.com/b.git\n"
    found = wanted(write(tmp_path, {"requirements.txt": lines}))
    assert [order.only_if_extension for order in found.orders] == [True, True]
    assert (found.named, "-r " in found.notes[0].fix) == ([], True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_as_people_save_it(tmp_path, encoding):
    write(tmp_path, {"a/setup.py": EXTENSION, "b/setup.py": EXTENSION, "more.txt": "six"})
    text = """# Für die GPU
--extra-index-url https://example.com/simple
-e ./a
./b ; os_name == "posix"
./absent; os_name == "nt"
-r more.txt
tqdm>=4 \\
  --hash=sha256:00  # pinned
torch-scatter -f https://example.com/wheels.html
pywin32; os_name == "nt"
"""
    (tmp_path / "my list.txt").write_text(text, encoding, newline="\r\n")
    found = wanted(files=[tmp_path / "my list.txt"])
    assert [(o.target, o.editable) for o in found.orders] == [
        (str(tmp_path / "a"), True),
        (str(tmp_path / "b"), False),
    ]
    assert [pins.parsed(line).name for line in found.named] == ["six", "tqdm", "torch-scatter"]
    assert "--hash=sha256:00" in found.named[1]
    assert found.orders[0].pip_arguments == ("--extra-index-url", "https://example.com/simple")


def test_a_folder_in_a_list_is_never_taken_for_a_name_on_the_index(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"r.txt": "./top", "top/setup.py": PYTHON_ONLY}))
    (order,) = wanted(files=["r.txt"]).orders
    assert (order.target, order.only_if_extension) == (str(tmp_path / "top"), False)


def test_the_pip_part_of_an_environment(tmp_path):
    text = "dependencies:\n  - python=3.7\n  - pip:\n    - submodules/knn\n    - six\n"
    write(tmp_path, {"environment.yml": text, "submodules/knn/setup.py": EXTENSION})
    found = wanted(files=[tmp_path / "environment.yml"])
    assert (relative(found, tmp_path), found.named) == (["submodules/knn"], ["six"])
    assert "not python=3.7" in found.notes[0].message


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("r.txt", "numpy=1.2=py37", "the line 'numpy=1.2=py37'"),
        ("r.txt", "-r r.txt", "includes itself"),
        ("r.txt", "-r absent.txt", "No such file"),
        ("r.txt", "./absent", "nothing there"),
        ("r.yml", "- a\n- b", "no conda environment"),
    ],
)
def test_a_bad_list(tmp_path, name, text, words):
    with pytest.raises(UsageError, match=words):
        wanted(files=[write(tmp_path, {name: text}) / name])


def test_what_cannot_be_asked(tmp_path):
    for call, words in (
        (wanted, "found nothing"),
        (lambda: wanted(tmp_path), "found neither"),
        (lambda: wanted("torch==1.4"), "torch itself"),
        (lambda: wanted(editables=["git+https://example.com/a.git"]), "Clone or unpack it"),
    ):
        with pytest.raises(UsageError, match=words):
            call()


def test_pins_that_would_change_torch_are_set_aside_and_named():
    lines = ["torch==1.7", "torch>=2", "pytorch", "torchaudio==0.7", "numpy==1.19", "nvidia-ml-py"]
    kept, (note,) = pins.without(lines, "a list")
    assert kept == ["torchaudio", "numpy==1.19", "nvidia-ml-py"]
    assert note.message.endswith(": torch==1.7, pytorch, torchaudio==0.7.")


@pytest.mark.parametrize(
    ("origin", "url", "requirement"),
    [
        ("https://example.com/me/top.git", "../vec.git", "git+https://example.com/me/vec.git@"),
        ("git@example.com:me/top.git", "../vec.git", "git+ssh://git@example.com/me/vec.git@"),
    ],
)
def test_a_submodule_that_was_not_cloned_is_wanted_at_its_commit(
    tmp_path, origin, url, requirement
):
    commit(write(tmp_path, {".gitmodules": f'[submodule "v"]\npath = ext/vec\nurl = {url}\n'}))
    pinned = ["update-index", "--add", "--cacheinfo", f"160000,{'a' * 40},ext/vec"]
    for words in (["remote", "add", "origin", origin], pinned):
        subprocess.run(["git", *words], cwd=tmp_path, check=True)
    assert [each.path for each in submodules.missing(tmp_path)] == [tmp_path / "ext/vec"]
    assert [order.target for order in wanted(tmp_path).orders] == [requirement + "a" * 40]
