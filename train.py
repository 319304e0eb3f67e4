"""`python train.py [DATA ...] [OPTIONS]` is `nanogpt-gpu train`."""

import sys

from nanogpt_gpu.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
