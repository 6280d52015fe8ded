"""Train BERT: `python train.py --precision true_fp16`. The same as `fp16gemm train`."""

import sys

from fp16gemm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
