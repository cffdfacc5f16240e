"""Showing and exporting results. Nothing here measures."""
