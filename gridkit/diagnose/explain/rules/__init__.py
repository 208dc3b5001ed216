"""The rules, a file for each kind of failure. Of several that match one line, the first counts."""

from gridkit.diagnose.explain.rules import (
    architectures,
    caches,
    cmake,
    compilers,
    cuda_versions,
    driver,
    gpus,
    headers,
    installers,
    just_in_time,
    kernels,
    linking,
    loading,
    missing,
    own_words,
    packages,
    process,
    setups,
    sources,
    triton,
    windows,
)

# These know which tool spoke, so they come before the rules for the same words from any tool.
_PARTICULAR = (*triton.RULES, *just_in_time.RULES, *caches.RULES, *gpus.RULES)
# What these find is no failure if the build then succeeds.
BUILDING = (
    *architectures.BUILDING,
    *windows.BUILDING,
    *compilers.RULES,
    *cmake.RULES,
    *installers.RULES,
    *setups.RULES,
    *process.RULES,
    *headers.RULES,
    *linking.RULES,
    *sources.RULES,
)
RUNNING = (
    *architectures.RUNNING,
    *cuda_versions.RULES,
    *driver.RULES,
    *kernels.RULES,
    *packages.RULES,
    *windows.LOADING,
    *loading.RULES,
    *missing.RULES,
    *own_words.RULES,
)
RULES = sorted((*_PARTICULAR, *BUILDING, *RUNNING), key=lambda rule: (rule.says, rule.fallback))
