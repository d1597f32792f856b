"""The protocol's calls, apart from how they travel. Answers that have no tensors are Triton's own messages."""

import hmac
import importlib.metadata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from numpy.typing import NDArray
from tritonclient.grpc import service_pb2 as pb

from nnsched import InvalidRequestError
from nnsched._arrays import datatypes
from nnsched._loop import in_thread
from nnsched._serve.front import FrontOptions
from nnsched._serve.inference.exchange import Parameters, RefusedError, Status
from nnsched._serve.inference.inferences import Inferences
from nnsched._serve.inference.metrics import Metrics
from nnsched._serve.inference.repository import Repository
from nnsched._serve.inference.shared_memory import SharedMemory
from nnsched._serve.inference.stock import Claim
from nnsched._serve.inference.transfers import Transfers

_EXTENSIONS = (
    *("binary_tensor_data", "classification", "model_configuration", "model_repository", "schedule_policy"),
    *("sequence", "statistics"),
)


class Service:
    def __init__(self, repository: Repository, options: FrontOptions) -> None:
        self.repository, self.options = repository, options
        self.shared_memory = SharedMemory(is_on=options.shared_memory, most_bytes=options.body_limit)
        self.bodies, self.answers = Transfers(options.body_limit), Transfers(options.body_limit)
        self.inferences = Inferences(repository, self.shared_memory, self.answers)
        self.metrics = Metrics(repository, self.inferences)

    def pass_time(self, now: float) -> None:
        self.inferences.sequences.expire(now)
        self.bodies.close_stalled(now)
        self.answers.close_stalled(now)

    def check_token(self, authorization: str) -> None:
        token = self.options.token
        if token is not None:
            scheme, _, given = authorization.partition(" ")
            is_right = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise RefusedError(Status.UNAUTHENTICATED, "this server needs `Authorization: Bearer TOKEN`")

    def server_metadata(self) -> Any:
        extensions = (*_EXTENSIONS, "system_shared_memory") if self.shared_memory.is_on else _EXTENSIONS
        return pb.ServerMetadataResponse(
            name="nnsched", version=importlib.metadata.version("nnsched"), extensions=extensions
        )

    async def model_metadata(self, name: str, version: str) -> Any:
        served = await self.repository.checked(name, version)
        inputs, outputs = (
            [
                {"name": name, "datatype": port.datatype, "shape": [-1] if port.shape is None else port.shape}
                for name, port in ports.items()
            ]
            for ports in (served.inputs, served.outputs)
        )
        versions, platform = list(self.repository.entries[name].versions), served.config.platform
        return pb.ModelMetadataResponse(name=name, versions=versions, platform=platform, inputs=inputs, outputs=outputs)

    def model_statistics(self, name: str, version: str) -> Any:
        if name:
            self.repository.served(name, version)
        chosen = [key for key in self._loaded() if name in ("", key[0]) and version in ("", key[1])]
        listed = [{"name": key[0], "version": key[1], **self.inferences.counts[key].as_tritons()} for key in chosen]
        return pb.ModelStatisticsResponse(model_stats=listed)

    async def index(self, *, only_ready: bool) -> Any:
        models = [{"name": name, "version": version, "state": "READY"} for name, version in self._loaded()]
        for name in () if only_ready else await in_thread(self.repository.names):
            entry = self.repository.entries.get(name)
            if entry is None:
                models.append({"name": name, "state": "UNAVAILABLE", "reason": "not loaded"})
            elif not entry.versions:
                models.append({"name": name, "state": entry.state, "reason": entry.reason})
        return pb.RepositoryIndexResponse(models=sorted(models, key=lambda each: each["name"]))

    async def load(self, name: str, parameters: Collection[str]) -> None:
        self._check_control()
        if any(each == "config" or each.startswith("file:") for each in parameters):
            raise InvalidRequestError("this server takes no model or config from a client; put them in its folder")
        await self.repository.load(name)

    async def unload(self, name: str) -> None:
        self._check_control()
        await self.repository.unload(name)
        self.inferences.sequences.forget(name)

    async def make_room_for_shared(self, inputs: Iterable[Parameters], body: Claim) -> None:
        """For the copies of a request's inputs that lie in shared memory."""
        size = self.shared_memory.bytes_in(inputs)
        if size:
            await self.bodies.make_room(body, body.amount + size)

    def shared_input(self, parameters: Parameters, datatype: str, shape: Sequence[int], subject: str) -> NDArray[Any]:
        return datatypes.from_raw(self.shared_memory.read(parameters), datatype, shape, subject)

    def _check_control(self) -> None:
        if not self.options.model_control:
            raise RefusedError(Status.PERMISSION_DENIED, "clients may load and unload models only with --model-control")

    def _loaded(self) -> list[tuple[str, str]]:
        return [(served.name, served.version) for served in self.repository.all_served()]
