"""Hooks in a running program. They write to a journal, and never print or raise errors."""
