"""`fp16gemm bench`: products, attention and whole training steps, each beside its peers."""
