"""A camera that knows nothing of nnsched. For each line of "rate seconds" it prints its frames' latencies."""

import json
import sys
import time

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
feed = {"x": np.random.default_rng(0).random((1, 3, int(sys.argv[2]), int(sys.argv[3])), np.float32)}
for line in sys.stdin:
    rate, seconds = map(float, line.split())
    session.run(None, feed), session.run(None, feed)
    start, latencies = time.monotonic(), []
    for arrival in start + np.arange(rate * seconds) / rate:
        time.sleep(max(0, arrival - time.monotonic()))
        # As with a real one, a frame that has been replaced is dropped, so that one delay does not make the rest late.
        if time.monotonic() < arrival + 1 / rate:
            session.run(None, feed)
        latencies.append(time.monotonic() - arrival)
    print(json.dumps(latencies), flush=True)
