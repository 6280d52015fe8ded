"""The gemm kernels."""
