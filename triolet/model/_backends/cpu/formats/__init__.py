"""The formats that the kernels multiply weights in. Each weight has its own, and each is a file."""
