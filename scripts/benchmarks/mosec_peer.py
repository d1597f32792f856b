"""MiniLM on mosec, which batches, in three set-ups. Give it an --address, or it listens on every interface.

It is spared the protocol: a request is its three rows of int64 and nothing else, and an answer is its floats.
"""

import os

import mosec
import numpy as np
import onnxruntime

CORES = len(os.sched_getaffinity(0))
NAMES = "input_ids", "attention_mask", "token_type_ids"


class Narrow(mosec.Worker):
    resp_mime_type, threads = "application/octet-stream", 1

    def __init__(self) -> None:
        super().__init__()
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = self.threads
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(os.environ["MODEL"], settings)

    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: list[bytes]) -> list[np.ndarray]:
        rows = np.frombuffer(b"".join(data), np.int64).reshape(len(data), len(NAMES), -1)
        return list(self._session.run(None, {name: rows[:, place] for place, name in enumerate(NAMES)})[0])

    def serialize(self, data: np.ndarray) -> bytes:
        return data.tobytes()


class Wide(Narrow):
    threads = CORES


class Patient(Narrow):
    pass


if __name__ == "__main__":
    server = mosec.Server()
    server.append_worker(Narrow, num=CORES, max_batch_size=16, max_wait_time=1, route="/narrow")
    server.append_worker(Patient, num=CORES, max_batch_size=16, max_wait_time=10, route="/patient")
    server.append_worker(Wide, max_batch_size=16, max_wait_time=1, route="/wide")
    server.run()
