"""Profiles of the traces that torch.profiler has saved."""
