"""Reading the files that torch.profiler exports."""
