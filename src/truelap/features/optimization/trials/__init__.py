"""Running one version of a program in a process of its own, and recording what it does."""
