"""What can become of a rank, and of its part in the all-reduce."""

from gridkit.base.findings import Word


class RankStatus(Word):
    """docs/clusters.md explains each."""

    OK = "ok"
    FAILED = "failed"
    CRASHED = "crashed"
    HUNG = "hung"
    SILENT = "silent"
    STOPPED = "stopped"


class SumOutcome(Word):
    OK = "ok"
    WRONG = "wrong"
    BROKEN = "broken"  # It raised or crashed.
    HUNG = "hung"
    ABANDONED = "abandoned"  # It broke or hung after another rank had broken it.
