"""Search over whole programs: rewrites, symbolic schedules, pruning and verification."""
