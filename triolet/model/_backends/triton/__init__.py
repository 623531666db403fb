"""The back end for CUDA: Triton kernels around the matrix products of PyTorch."""
