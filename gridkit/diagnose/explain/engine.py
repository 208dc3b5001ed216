"""Decides which of the lines that the rules match are the causes."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import IO, Any

from gridkit.base.findings import Code, Finding, Severity
from gridkit.diagnose.causes import Cause, Values
from gridkit.diagnose.explain import asides, context, rules, unknown, unpacking
from gridkit.diagnose.explain.passage import Tone
from gridkit.diagnose.explain.rule import Rule, Says
from gridkit.diagnose.explain.scan import Hit, Scan

_BREAK_BUILDS = {
    Code.HOST_TOOLCHAIN,
    Code.SOURCE_OR_HEADERS,
    Code.BUILD_PROCESS,
    Code.TORCH_ABI,
    Code.ARCH_REQUEST,
    Code.TOOLKIT_CANNOT_TARGET,
}
_FOLLOWS_FROM = {Code.ILLEGAL_ACCESS: {Code.GPU_UNSUPPORTED}}
# How a program fails that went on without a part, and then needs it.
_LACKS_A_PART = {Code.EXTENSION_MISSING, Code.CPU_ONLY_BUILD}


def _located(hit: Hit) -> dict[str, Any]:
    place = {"place": ", ".join(hit.place)} if hit.place else {}
    return {"line": hit.line, "line_number": hit.number} | place


@dataclass
class Explanation:
    findings: list[tuple[Finding, Hit]] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    unexplained: Hit | None = None  # The first error, if no finding is one.
    has_text: bool = False

    @property
    def has_error(self) -> bool:
        return any(finding.is_error for finding, _ in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "versions": self.versions,
            "findings": [asdict(finding) | _located(hit) for finding, hit in self.findings],
            "unexplained": self.unexplained and _located(self.unexplained),
        }


def _was_overcome(hit: Hit, scan: Scan) -> bool:
    return hit.number < scan.last_success and "build_failed" not in scan.facts


def _applying(scan: Scan) -> Iterator[tuple[Rule, Hit]]:
    """One rule for each line, earliest first, as later errors tend to follow from earlier ones."""
    taken = set()
    matched = [rule for rule in rules.RULES if rule in scan.hits]
    for rule in sorted(matched, key=lambda rule: (rule.says, scan.hits[rule].number)):
        hit = scan.hits[rule]
        if (rule.says, hit.number) in taken or not rule.applies(scan.facts | hit.groups):
            continue
        taken.add((rule.says, hit.number))
        if not (rule in rules.BUILDING and _was_overcome(hit, scan)):
            yield rule, hit


def _causes(applying: list[tuple[Rule, Hit]]) -> list[tuple[Rule, Hit]]:
    """Without those that follow from an earlier one."""
    causes = []
    codes: set[Code] = set()
    for rule, hit in applying:
        code = rule.causes[0].code
        follows_from = _BREAK_BUILDS if rule.fallback else _FOLLOWS_FROM.get(code, set())
        if rule.says == Says.CAUSE and not codes & follows_from:
            causes.append((rule, hit))
            if not hit.was_caught:
                codes.add(code)
    return causes


def _counting(scan: Scan) -> Iterator[tuple[Rule, Hit, Severity]]:
    applying = list(_applying(scan))
    causes = _causes(applying)
    symptoms = [(rule, hit) for rule, hit in applying if rule.says >= Says.SYMPTOM]
    # The program may have gone on after any of them, so one that stopped it comes first.
    symptoms.sort(key=lambda each: each[1].was_caught)
    fatal = [(rule, hit) for rule, hit in causes if not hit.was_caught]
    recovered = [(rule, hit) for rule, hit in causes if hit.tone == Tone.RECOVERED]
    failures = fatal or [(rule, hit) for rule, hit in symptoms if not hit.was_caught][:1]
    led_to_failure = any(rule.causes[0].code in _LACKS_A_PART for rule, _ in failures)
    if led_to_failure:
        fatal = causes
    if fatal:
        yield from ((rule, hit, Severity.ERROR) for rule, hit in fatal)
    elif failures or not recovered:
        yield from _without_a_cause(applying, symptoms[:1], scan)
    yield from ((rule, hit, Severity.WARNING) for rule, hit in recovered if not led_to_failure)


def _without_a_cause(
    applying: list[tuple[Rule, Hit]], symptoms: list[tuple[Rule, Hit]], scan: Scan
) -> Iterator[tuple[Rule, Hit, Severity]]:
    has_failed = symptoms or "build_failed" in scan.facts
    for rule, hit in applying:
        if rule.says == Says.HINT:
            # Only a hint about the build explains a failed build, or the module that it left out.
            explains = has_failed and rule in rules.BUILDING
            if explains or not symptoms:
                yield rule, hit, Severity.ERROR if explains else Severity.WARNING
    for rule, hit in symptoms:
        went_on = hit.was_caught and unknown.REAL not in scan.hits
        yield rule, hit, Severity.WARNING if went_on else Severity.ERROR


def _finding(cause: Cause, severity: Severity, hit: Hit, values: Values, cures: bool) -> Finding:
    if "windows" in values:
        cause = replace(cause, fix=cause.on_windows or cause.fix)
    elif cures and cause.cure and cause.curable(values):
        cause = replace(cause, fix=f"{cause.cure} By hand: {cause.fix}")
    finding = cause.finding(hit.where, values, severity)
    finding = replace(finding, fix=" ".join([finding.fix, *asides.for_finding(finding, values)]))
    shown = [f"{context.LABELS[name]} {values[name]}" for name in cause.shows if name in values]
    if shown:
        return replace(finding, message=f"{finding.message} The log shows {', '.join(shown)}.")
    return finding


def _findings(scan: Scan, cures: bool) -> Iterator[tuple[Finding, Hit]]:
    reported = []
    for rule, hit, severity in _counting(scan):
        if rule.causes in reported:
            continue
        reported.append(rule.causes)
        values = scan.facts | hit.groups
        values |= {name: derive(values) for name, derive in rule.derive.items()}
        weights = {cause: cause.weight(values) for cause in rule.causes}
        for cause in sorted(rule.causes, key=lambda cause: weights[cause], reverse=True):
            likely = weights[cause] >= 0
            yield _finding(cause, severity if likely else Severity.NOTE, hit, values, cures), hit


def _first_error(scan: Scan) -> Hit | None:
    hit = scan.hits.get(unknown.REAL) or scan.hits.get(unknown.REPEATED)
    return None if hit is None or _was_overcome(hit, scan) else hit


def explain(stream: IO[bytes], cures: bool = False, known: Values | None = None) -> Explanation:
    """With `cures`, fixes name `gridkit install`. In its own report, that would be a circle.

    `known` are facts, by their names in `context`, that overrule what the log states.
    """
    explanation, said = Explanation(), set()
    for log in unpacking.logs(stream):
        scan = Scan(log.place, facts=dict(known or {}))
        scan.read(log.blocks)
        explanation.has_text |= scan.has_text
        for finding, hit in _findings(scan, cures):
            # A CI service stores each line in two files: the job's, and the step's.
            if (finding.message, hit.line) not in said:
                said.add((finding.message, hit.line))
                explanation.findings.append((finding, hit))
        for name in context.LABELS:
            if name in scan.facts:
                explanation.versions.setdefault(name, scan.facts[name])
        explanation.unexplained = explanation.unexplained or _first_error(scan)
    if explanation.has_error:
        explanation.unexplained = None
    return explanation
