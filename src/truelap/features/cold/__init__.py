"""A statement's first calls in a new process: the parent's side, the child's, and its caches."""
