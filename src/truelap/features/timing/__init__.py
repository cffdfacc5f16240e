"""`bench`, `do_bench` and the demo: how long one call takes, and why."""
