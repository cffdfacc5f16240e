"""What the host and the GPU did, as plain data."""
