"""Every command's JSON report, against the one schema."""

import json
from importlib import resources

import jsonschema
import pytest

from gridkit import cli
from tests.support.helpers import ROOT, python

SCHEMA = json.loads((resources.files("gridkit.base") / "report.schema.json").read_text())
CALLS = {
    "arch": ["arch"],
    "cache": ["cache", "clear"],
    "check": ["check", "-m", "this"],
    "doctor": ["doctor", "gridkit", "--gpu", "9.0"],
    "env": ["env"],
    "explain": ["explain", "{log}"],
    "install": ["install", str(ROOT / "examples/extension"), "--dry-run"],
    "rebuild": ["rebuild", "--all"],
    "selftest": ["selftest"],
}


def validate(report, command):
    jsonschema.validate(report, SCHEMA | {"anyOf": [{"$ref": f"#/$defs/{command}"}]})


def fields(definition):
    if "$ref" in definition:
        return fields(SCHEMA["$defs"][definition["$ref"].rpartition("/")[2]])
    return set(definition.get("properties", ())).union(*map(fields, definition.get("anyOf", ())))


def test_it_names_each_command():
    commands = cli._parser()._subparsers._group_actions[0].choices
    assert {each["$ref"].rpartition("/")[2] for each in SCHEMA["anyOf"]} == {*commands} == {*CALLS}


@pytest.mark.parametrize("command", CALLS)
def test_a_report_follows_it_and_would_not_with_a_field_lost(command, fake_driver, tmp_path):
    (log := tmp_path / "log").write_text("RuntimeError: CUDA error: invalid device function")
    words = [word.format(log=log) for word in CALLS[command]]
    env = fake_driver.env(XDG_CACHE_HOME=str(tmp_path / "cache"))
    report = json.loads(python("-m", "gridkit", *words[:1], "--json", *words[1:], env=env).stdout)
    validate(report, command)
    assert report.keys() - fields(SCHEMA["$defs"][command]) == {"schema"}
    del report["left_alone" if command == "cache" else "findings"]
    with pytest.raises(jsonschema.ValidationError):
        validate(report, command)


@pytest.mark.parametrize(
    "file",
    sorted(ROOT.glob("tests/stored/*/[as]*.json")),
    ids=lambda f: f"{f.parent.name}/{f.name}",
)
def test_stored_reports_follow_it(file):
    validate(json.loads(file.read_text()), file.stem.partition("-")[0])
