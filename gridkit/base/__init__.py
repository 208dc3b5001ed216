"""What every part uses: findings, child processes, locks, the cache and settings. No torch."""
