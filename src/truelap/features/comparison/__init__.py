"""`compare`: whether another version is faster."""
