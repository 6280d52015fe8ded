"""`fp16gemm doctor`: what each mode really computes on this machine."""
