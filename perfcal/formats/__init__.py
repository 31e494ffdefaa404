"""Reading and writing files: calibration folders, generated code, StarPU and PaStiX."""
