"""`fp16gemm bench train`: whole training steps, beside their peers."""
