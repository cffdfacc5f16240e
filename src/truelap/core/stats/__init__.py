"""Statistics of plain numbers: series of samples, groups of processes, and sequential intervals."""
