"""Stands in for streams and graphs on the CPU. It shows that the driver keeps the rules of a capture, and no more."""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    """Replays the very calls on the very tensors. As on a GPU, capturing leaves no results, and may read none."""

    workspace = set()  # noqa: RUF012  (the graphs that have used the one that cuBLAS has now)
    alive = None  # `install` makes it a weak set

    def __init__(self):
        super().__init__()
        self.calls = []
        self.alive.add(self)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "read back during a capture"
        results = function(*arguments, **(options or {}))
        is_view = function.is_view or torch.Tag.inplace_view in function.tags
        if not is_view and function is not torch.ops.aten._unsafe_view.default:
            self.calls.append((function, arguments, options or {}, tree_leaves(results)))
        return results

    def replay(self):
        for function, arguments, options, results in self.calls:
            for old, new in zip(results, tree_leaves(function(*arguments, **options)), strict=True):
                old.copy_(new.reshape(old.shape))


@contextlib.contextmanager
def capturing(graph, **options):
    assert not Graph.workspace, "two graphs share a workspace"
    Graph.workspace.add(id(graph))
    with graph:
        yield
    for *_, results in graph.calls:
        for result in results:
            result.fill_(0)


def out_of_memory(*arguments, **options):
    raise torch.OutOfMemoryError("CUDA out of memory")


def install(monkeypatch):
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))
    monkeypatch.setattr(Graph, "alive", weakref.WeakSet())
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", Graph.workspace.clear, raising=False)
    parts = {"Stream": mock.Mock(), "Event": mock.Mock(), "stream": contextlib.nullcontext}
    for name, part in (parts | {"CUDAGraph": Graph, "graph": capturing}).items():
        monkeypatch.setattr(torch.cuda, name, part)


@contextlib.contextmanager
def switches_put_back():
    """The driver sets them for the whole process."""
    libraries = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    precisions, benchmark = [each.fp32_precision for each in libraries], torch.backends.cudnn.benchmark
    older = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = older
        for library, precision in zip(libraries, precisions, strict=True):
            library.fp32_precision = precision
