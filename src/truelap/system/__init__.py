"""Facts about the machine: NVML and the environment."""
