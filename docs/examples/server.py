"""An HTTP endpoint with a deadline for each request.

pip install fastapi uvicorn
MODEL=model.onnx uvicorn server:app
curl 'localhost:8000/run?timeout=0.05' --json '{"x": [1, -2, 3]}'
"""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, HTTPException

import nnsched


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with nnsched.Runtime() as runtime:
        app.state.model = await runtime.compile(os.environ["MODEL"], max_queued=256)
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/run")
async def run(inputs: dict[str, Any], timeout: float = 1.0) -> dict[str, Any]:
    try:
        # Unlike `run`, `submit` refuses at once when the queue is full.
        result = await app.state.model.submit(inputs, timeout=timeout)
    except (nnsched.InvalidRequestError, nnsched.ExecutionError) as error:
        raise HTTPException(422, str(error)) from None
    except nnsched.DeadlineMissedError as error:
        raise HTTPException(504, {"phase": error.phase, "worth_retrying": error.transient}) from None
    except (nnsched.ResourceExhaustedError, nnsched.DeviceLostError) as error:
        raise HTTPException(503, str(error)) from None
    return {name: array.tolist() for name, array in result.items()}
