"""h2's connection, with bounds where it has none: on what a client can make it hold, and on the work of one call."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import hpack
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import Event
from h2.exceptions import DenialOfServiceError
from h2.frame_buffer import FrameBuffer
from h2.settings import SettingCodes, Settings
from hyperframe import frame as frames

_LARGEST = 1 << 16  # bytes of a frame, and of headers with their CONTINUATIONs. h2 has the same for them decoded.
_NAMES_AN_ENTRY = 0x80
_BYTES_AS_A_FRAME, _STREAMS_AS_A_FRAME = 32, 16  # in work
# h2 would keep every unknown setting, and as large a table of our headers as the client allows.
_HEEDED_SETTINGS = SettingCodes.INITIAL_WINDOW_SIZE, SettingCodes.MAX_FRAME_SIZE
# After a client's GOAWAY h2 would refuse to send, though the streams that have begun go on.
_IGNORED = frames.GoAwayFrame, frames.AltSvcFrame


class BoundedConnection(H2Connection):
    """It takes one frame at a time, so its state is never ahead of the events that it has given."""

    MAX_CLOSED_STREAMS = 64  # h2 needs them only for a client's late trailers, and gRPC has none

    def __init__(self, settings: dict[SettingCodes, int]) -> None:
        """`settings` hold at once. Streams and headers beyond them are the caller's to refuse, one stream at a time."""
        super().__init__(
            H2Configuration(
                client_side=False,
                validate_inbound_headers=False,
                normalize_inbound_headers=False,
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
            )
        )
        self.incoming_buffer = self._frames = _OneAtATime(server=True)
        self.encoder, self.decoder, self.max_inbound_frame_size = _Tableless(), _Remembering(_LARGEST), _LARGEST
        self.local_settings = Settings(client=False, initial_values=settings | {SettingCodes.MAX_FRAME_SIZE: _LARGEST})
        self.initiate_connection()
        del self.local_settings[SettingCodes.MAX_CONCURRENT_STREAMS]  # or one too many would end them all

    def add(self, data: bytes) -> None:
        self._frames.add_data(data)
        self._frames.added += len(data)

    def take_frame(self) -> tuple[list[Event], int]:
        """Its events, and the work that it was, in plain frames. That is 0 if no whole one has come."""
        events = self.receive_data(b"")
        match frame := self._frames.latest:
            case frames.HeadersFrame():  # h2 counts the open streams for each new one
                return events, 1 + len(frame.data) // _BYTES_AS_A_FRAME + len(self.streams) // _STREAMS_AS_A_FRAME
            case frames.SettingsFrame():
                return events, 1 + frame.body_len // _BYTES_AS_A_FRAME + len(self.streams)
        return events, int(frame is not None)


class _OneAtATime(FrameBuffer):
    latest: frames.Frame | None = None
    added = 0  # bytes, since the latest whole frame

    def __iter__(self) -> Iterator[frames.Frame]:  # type: ignore[override]
        self.latest = frame = next(self, None)
        if frame is None:
            # h2 looks at a frame's length only once it has all of it, which may be 16 MiB.
            if self.added > 2 * _LARGEST:
                raise DenialOfServiceError(f"a frame, or headers, have over {_LARGEST} bytes")
            return
        self.added = 0
        if isinstance(frame, frames.HeadersFrame) and len(frame.data) > _LARGEST:
            raise DenialOfServiceError(f"headers have over {_LARGEST} bytes")
        if isinstance(frame, frames.SettingsFrame):
            frame.settings = {code: frame.settings[code] for code in _HEEDED_SETTINGS if code in frame.settings}
        if not isinstance(frame, _IGNORED):
            yield frame


class _Remembering(hpack.Decoder):
    """Most calls repeat the one before, in bytes that each name an entry of the table, and so leave it as it is."""

    _block = b""
    _fields: Iterable[hpack.HeaderTuple] = ()

    def decode(self, data: Any, raw: bool = False) -> Iterable[hpack.HeaderTuple]:
        if data != self._block or min(data, default=0) < _NAMES_AN_ENTRY:
            self._block, self._fields = data, super().decode(data, raw)
        return self._fields


class _Tableless(hpack.Encoder):
    """Its blocks suit any connection at any time, so the usual ones are encoded once."""

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        return _block(tuple(headers))


@functools.lru_cache(16)
def _block(fields: tuple[tuple[bytes, bytes], ...]) -> bytes:
    encoder = hpack.Encoder()
    encoder.header_table_size = 0
    return encoder.encode([hpack.NeverIndexedHeaderTuple(*each) for each in fields], huffman=False)
