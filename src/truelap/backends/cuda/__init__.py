"""The thin part that touches CUDA, all through ctypes."""
