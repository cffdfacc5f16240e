"""Frozen records of what was measured, and their JSON form."""
