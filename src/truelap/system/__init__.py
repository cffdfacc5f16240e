"""The operating system and the machine: processes, signals, cores, NVML and writing files."""
