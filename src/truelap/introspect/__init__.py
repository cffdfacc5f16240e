"""Looking into users' objects and source lines, and patching their functions."""
