"""The file MODEL on KServe's Python server, in three set-ups. It listens on every interface, so give it a namespace."""

import asyncio
import concurrent.futures
import os

import kserve
import onnxruntime

CORES = len(os.sched_getaffinity(0))


class Session(kserve.Model):
    """With no `at_once`, it runs on the event loop, which is quickest for one caller."""

    def __init__(self, name: str, threads: int, at_once: int | None) -> None:
        super().__init__(name)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(os.environ["MODEL"], settings)
        self._output = self._session.get_outputs()[0].name
        self._pool, self.ready = at_once and concurrent.futures.ThreadPoolExecutor(at_once), True

    async def predict(self, payload: kserve.InferRequest, headers: object = None) -> kserve.InferResponse:
        feed = {each.name: each.as_numpy() for each in payload.inputs}
        if self._pool:
            (result,) = await asyncio.get_running_loop().run_in_executor(self._pool, self._session.run, None, feed)
        else:
            (result,) = self._session.run(None, feed)
        output = kserve.InferOutput(self._output, list(result.shape), "FP32")
        output.set_data_from_numpy(result, binary_data=True)
        return kserve.InferResponse(payload.id or "0", self.name, [output], use_binary_outputs=True)


if __name__ == "__main__":
    models = [Session("inline", CORES, None), Session("wide", CORES, 2), Session("narrow", 1, CORES)]
    kserve.ModelServer(http_port=8080, grpc_port=8081, enable_latency_logging=False).start(models)
