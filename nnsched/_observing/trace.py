"""Writes spans, as they end, to a file that Perfetto opens."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from nnsched._errors import InvalidRequestError, ResourceExhaustedError
from nnsched._observing.observer import Span

Watching = Callable[[Callable[[Span], None]], contextlib.AbstractContextManager[None]]
_VALUE_FIELDS = {str: "string_value", int: "int_value", float: "double_value"}


class _Json:
    """Chrome's trace events, with a process for each group and a thread for each row."""

    head, tail = b'{"displayTimeUnit":"ms","traceEvents":[\n{"ph":"M","name":"nnsched","pid":0}', b"\n]}\n"

    def track(self, number: int, name: str, group: int | None) -> bytes:
        kind = "process_name" if group is None else "thread_name"
        return self._event(ph="M", name=kind, pid=group or number, tid=number, args={"name": name})

    def span(self, span: Span, group: int, row: int) -> bytes:
        start, end = round(span.start * 1e6), round(span.end * 1e6)
        return self._event(ph="X", name=span.name, pid=group, tid=row, ts=start, dur=end - start, args=span.fields)

    def _event(self, **fields: Any) -> bytes:
        return b",\n" + msgspec.json.encode(fields)


class _Protobuf:
    """Perfetto's own track events. Serialised traces that are put end to end form one trace."""

    head = tail = b""

    def __init__(self) -> None:
        # Imported late, because few programs trace.
        from perfetto.protos.perfetto.trace import perfetto_trace_pb2

        self._protos = perfetto_trace_pb2

    def track(self, number: int, name: str, group: int | None) -> bytes:
        return self._packets({"track_descriptor": {"uuid": number, "name": name, "parent_uuid": group}})

    def span(self, span: Span, group: int, row: int) -> bytes:
        notes = [{"name": name, _VALUE_FIELDS[type(value)]: value} for name, value in span.fields.items()]
        begin = {"type": "TYPE_SLICE_BEGIN", "track_uuid": row, "name": span.name, "debug_annotations": notes}
        return self._packets(
            {"timestamp": round(span.start * 1e9), "track_event": begin},
            {"timestamp": round(span.end * 1e9), "track_event": {"type": "TYPE_SLICE_END", "track_uuid": row}},
        )

    def _packets(self, *packets: dict[str, Any]) -> bytes:
        trace = self._protos.Trace(packet=[{"trusted_packet_sequence_id": 1, **packet} for packet in packets])
        data: bytes = trace.SerializeToString()
        return data


class _Recorder:
    def __init__(self, path: str) -> None:
        self._format = _Json() if path.lower().endswith(".json") else _Protobuf()
        self._tracks: dict[tuple[str, int | None], int] = {}
        self._failure: Exception | None = None
        self._file = open(path, "wb")  # noqa: SIM115
        self._file.write(self._format.head)

    def record(self, span: Span) -> None:
        # A full disk must not stop the requests that are being traced.
        try:
            group = self._track(span.group, None)
            self._file.write(self._format.span(span, group, self._track(span.row, group)))
        except Exception as error:
            self._failure = error.with_traceback(None)

    def close(self) -> None:
        with self._file:
            self._file.write(self._format.tail)
        if self._failure:
            raise self._failure

    def _track(self, name: str, group: int | None) -> int:
        number = self._tracks.get((name, group))
        if number is None:
            number = self._tracks[name, group] = len(self._tracks) + 1
            self._file.write(self._format.track(number, name, group))
        return number


@contextlib.contextmanager
def recording(watching: Watching, path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        recorder = _Recorder(os.fsdecode(path))
    except (OSError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"cannot write a trace to {path!r}: {error}") from None
    try:
        with watching(recorder.record):
            yield
    finally:
        try:
            recorder.close()
        except Exception as error:
            raise ResourceExhaustedError(f"the trace {os.fspath(path)!r} is incomplete: {error}") from None
