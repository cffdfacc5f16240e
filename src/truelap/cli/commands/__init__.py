"""One file for each command, with its flags and its handler."""
