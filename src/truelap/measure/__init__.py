"""The sampling passes. They know devices only as backends, and never print."""
