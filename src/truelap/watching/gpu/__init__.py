"""Following a watched program's GPU."""
