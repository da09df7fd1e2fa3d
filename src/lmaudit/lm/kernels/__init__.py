"""The output layer's compiled kernels: Numba on a CPU, and Triton on CUDA."""
