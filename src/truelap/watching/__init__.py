"""Hooks in a live program. They record into a journal, and never print or stop it."""
