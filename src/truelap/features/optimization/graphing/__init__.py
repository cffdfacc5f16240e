"""Running a call as a CUDA graph, for as long as that does the same as the call."""
