"""The ``cpu`` back end: Numba kernels, compiled for this machine. See ``docs/kernels.md``."""
