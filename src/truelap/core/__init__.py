"""Estimates, statistics, units, argument checks and logging. Nothing here knows a device."""
