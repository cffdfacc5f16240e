"""The ranks of one job, merged into one result."""
