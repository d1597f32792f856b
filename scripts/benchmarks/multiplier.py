"""A numpy job that knows nothing of nnsched. It is driven as embedder.py is, and ignores the rows."""

import sys
import time

import numpy as np

matrix = np.random.default_rng(0).random((1024, 1024), np.float32)
for line in sys.stdin:
    start, count = time.monotonic(), 0
    while not count or time.monotonic() < start + float(line.split()[1]):
        matrix @ matrix
        count += 1
    print(count / (time.monotonic() - start), flush=True)
