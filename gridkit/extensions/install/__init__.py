"""`gridkit install`, and rebuilding what it installed."""
