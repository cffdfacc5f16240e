"""Timing a watched program's GPU work."""
