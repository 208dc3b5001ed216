"""Gets the toolkit and the compiler that a build lacks. `equip` is the way in."""

import os
from collections.abc import Mapping
from dataclasses import replace

from gridkit.base.findings import Code, Finding, FindingError
from gridkit.toolchain import choice, compilers, parts, toolkits
from gridkit.toolchain.facts import Facts
from gridkit.toolchain.fetching import kept, layout
from gridkit.toolchain.fetching.download import Say
from gridkit.toolchain.parts import Cuda, Gcc, Part
from gridkit.toolchain.toolkits import Toolkit


def _does_not_work(part: Part, why: str, env: Mapping[str, str]) -> FindingError:
    message = f"the copy in {parts.folder(part, env)} does not work: {why}."
    fix = "To fetch it again, run: gridkit cache clear toolchains"
    return FindingError(Finding.error(Code.HOST_TOOLCHAIN, str(part), message, fix))


def _with_compiler(facts: Facts, part: Gcc, env: Mapping[str, str]) -> Facts:
    compiler = compilers.identify([str(layout.compiler(parts.folder(part, env)))], env)
    if compiler is None:
        raise _does_not_work(part, "it does not run", env)
    facts = replace(facts, compiler=facts.compiler or compiler)
    if facts.settings.names_host_compiler:
        return facts

    def tried_again(toolkit: Toolkit) -> Toolkit:
        return toolkits.examine(toolkit.nvcc, env, [compiler]) if toolkit.problem else toolkit

    return replace(
        facts,
        host_compilers=(*facts.host_compilers, compiler),
        named_toolkit=facts.named_toolkit and tried_again(facts.named_toolkit),
        toolkits=tuple(map(tried_again, facts.toolkits)),
    )


def _with_toolkit(facts: Facts, part: Cuda, env: Mapping[str, str]) -> Facts:
    nvcc = layout.nvcc(part, parts.folder(part, env))
    toolkit = toolkits.examine(str(nvcc), env, facts.host_compilers)
    if not toolkit.archs or not toolkit.cudart:
        raise _does_not_work(part, str(toolkit.problem), env)
    # A toolkit is fetched only if CUDA_HOME, where it is set, holds none.
    settings = replace(facts.settings, cuda_home=None)
    return replace(facts, settings=settings, toolkits=(*facts.toolkits, toolkit))


def equip(
    facts: Facts, say: Say, env: Mapping[str, str] = os.environ, dry_run: bool = False
) -> Facts:
    """The same facts, with a toolkit and a compiler that fit wherever fetching can provide them.

    One part is added at a time, as only a trial compile shows whether the next one is needed.
    A dry run adds what is in the cache, and no more. Raises FindingError if a fetch fails.
    """
    while needs := choice.needs(facts):
        part, why = needs[0]
        if dry_run and part not in facts.cached:
            break
        kept.ensure(part, why, [need.part for need in needs], say, env)
        facts = replace(facts, added=facts.added | {part})
        if isinstance(part, Gcc):
            facts = _with_compiler(facts, part, env)
        elif isinstance(part, Cuda):
            facts = _with_toolkit(facts, part, env)
    return facts
