"""`profile`: where the time and memory of a call or a step go."""
