"""Whether a version with remedies still computes what the original does."""
