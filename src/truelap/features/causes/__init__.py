"""Causes of slowness that have names, for `run`, `watch` and `bench` alike."""
