"""Keeps a function's libraries to its threads.

A session of ONNX Runtime that a function makes with more than one thread also needs the entry
`session.force_spinning_stop=1`, or its threads spin after each call. No variable of the environment sets that.
"""

import functools
import os
import sys

# Each is read as its library is loaded, or makes its pool of threads.
_COUNTS = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS"),
    *("NUMBA_NUM_THREADS", "NUMEXPR_NUM_THREADS", "OPENCV_FOR_THREADS_NUM", "TF_NUM_INTRAOP_THREADS"),
    *("RAYON_NUM_THREADS", "POLARS_MAX_THREADS"),
)
# Threads that spin after a call take cores that the scheduler has given to other work.
_NO_SPINNING = {"OMP_WAIT_POLICY": "passive", "KMP_BLOCKTIME": "0"}


@functools.lru_cache(maxsize=1)  # finding the libraries takes milliseconds
def limit_threads(count: int) -> None:
    import threadpoolctl

    for name, value in _NO_SPINNING.items():
        os.environ.setdefault(name, value)
    os.environ.update(dict.fromkeys(_COUNTS, str(count)))
    threadpoolctl.threadpool_limits(count)
    torch = sys.modules.get("torch")
    if torch:
        torch.set_num_threads(count)
