"""`optimize`: try remedies on a callable or a script, and keep the fastest right version."""
