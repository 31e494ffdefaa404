"""NVIDIA GPU workers, through CuPy."""
