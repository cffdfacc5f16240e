"""Where work runs: the CPU, CUDA, and what each framework adds."""
