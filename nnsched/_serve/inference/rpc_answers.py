"""The answers to gRPC's calls that run no model."""

from typing import Any

from google.protobuf import wrappers_pb2
from tritonclient.grpc import service_pb2 as pb

from nnsched._serve.inference.clients import Connection
from nnsched._serve.inference.exchange import RefusedError, Status
from nnsched._serve.inference.service import Service

_SERVING, _NOT_SERVING = 1, 2


class Answers:
    """Its methods have the names of the protocol's."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def health(self, request: Any, connection: Connection) -> Any:
        """As in Triton, whatever service is named. On the wire, these wrappers are the health service's messages."""
        return wrappers_pb2.UInt32Value(value=_SERVING if self._service.repository.is_ready else _NOT_SERVING)

    async def ServerLive(self, request: Any, connection: Connection) -> Any:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, request: Any, connection: Connection) -> Any:
        return pb.ServerReadyResponse(ready=self._service.repository.is_ready)

    async def ModelReady(self, request: Any, connection: Connection) -> Any:
        self._service.repository.hurry(request.name)
        try:
            self._service.repository.served(request.name, request.version)
        except RefusedError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=True)

    async def ServerMetadata(self, request: Any, connection: Connection) -> Any:
        return self._service.server_metadata()

    async def ModelMetadata(self, request: Any, connection: Connection) -> Any:
        return await self._service.model_metadata(request.name, request.version)

    async def ModelConfig(self, request: Any, connection: Connection) -> Any:
        served = await self._service.repository.checked(request.name, request.version)
        return pb.ModelConfigResponse(config=served.config)

    async def ModelStatistics(self, request: Any, connection: Connection) -> Any:
        return self._service.model_statistics(request.name, request.version)

    async def RepositoryIndex(self, request: Any, connection: Connection) -> Any:
        return await self._service.index(only_ready=request.ready)

    async def RepositoryModelLoad(self, request: Any, connection: Connection) -> Any:
        await self._service.load(request.model_name, request.parameters)
        return pb.RepositoryModelLoadResponse()

    async def RepositoryModelUnload(self, request: Any, connection: Connection) -> Any:
        await self._service.unload(request.model_name)
        return pb.RepositoryModelUnloadResponse()

    async def SystemSharedMemoryStatus(self, request: Any, connection: Connection) -> Any:
        regions = self._service.shared_memory.status(request.name)
        return pb.SystemSharedMemoryStatusResponse(regions={each["name"]: each for each in regions})

    async def SystemSharedMemoryRegister(self, request: Any, connection: Connection) -> Any:
        self._service.shared_memory.register(
            request.name, key=request.key, offset=request.offset, byte_size=request.byte_size, connection=connection
        )
        return pb.SystemSharedMemoryRegisterResponse()

    async def SystemSharedMemoryUnregister(self, request: Any, connection: Connection) -> Any:
        self._service.shared_memory.unregister(request.name, connection)
        return pb.SystemSharedMemoryUnregisterResponse()

    async def CudaSharedMemoryStatus(self, request: Any, connection: Connection) -> Any:
        return pb.CudaSharedMemoryStatusResponse()

    async def CudaSharedMemoryRegister(self, request: Any, connection: Connection) -> Any:
        raise RefusedError(Status.INVALID_ARGUMENT, "this server takes no CUDA shared memory")

    async def CudaSharedMemoryUnregister(self, request: Any, connection: Connection) -> Any:
        return pb.CudaSharedMemoryUnregisterResponse()
