"""The rules, a file for each kind of failure. Of several that match one line, the first counts."""

from gridkit.diagnose.explain.rules import (
    architectures,
    compilers,
    cuda_versions,
    driver,
    headers,
    kernels,
    linking,
    loading,
    missing,
    own_words,
    packages,
    process,
    sources,
    windows,
)

# What these find is no failure if the build then succeeds.
BUILDING = (
    *architectures.BUILDING,
    *windows.BUILDING,
    *compilers.RULES,
    *process.RULES,
    *headers.RULES,
    *linking.RULES,
    *sources.RULES,
)
_OTHERS = (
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
RULES = sorted((*BUILDING, *_OTHERS), key=lambda rule: (rule.says, rule.fallback))
