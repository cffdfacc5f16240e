"""The wrappers around PyTorch that tell the recorder what the program does."""
