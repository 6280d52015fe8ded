"""`audit`: each GEMM's error and range, measured on a real call."""
