import io

from gridkit.cli import main
from gridkit.diagnose.explain import engine
from gridkit.diagnose.explain.rule import Cause, rule
from gridkit.errors import Code
from tests.support.samples import assert_sample, read_sample


def test_the_sample_of_explain(tmp_path, capsys):
    log = tmp_path / "build.log"
    log.write_text(read_sample("troubleshooting.md", "log"))
    assert main(["explain", str(log)]) == 1
    assert_sample("troubleshooting.md", "explain", capsys.readouterr().out)


def test_the_rule_in_the_recipe_explains_its_case(monkeypatch):
    names = {"rule": rule, "Cause": Cause, "Code": Code}
    rules = eval(f"[{read_sample('diagnoses.md', 'rule')}]", names)
    ((line, code, words),) = eval(f"[{read_sample('diagnoses.md', 'case')}]")
    monkeypatch.setattr(engine, "RULES", [*engine.RULES, *rules])
    monkeypatch.setattr(engine, "_BY_KEYWORD", engine._rules_by_keyword())
    ((finding, _),) = engine.explain(io.BytesIO(line.encode())).findings
    assert finding.code == code
    assert words in str(finding)
