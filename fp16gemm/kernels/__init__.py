"""What a kernel is asked to do, and the kernels: ours in CUDA and Mosaic, and the vendors'."""
