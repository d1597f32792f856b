"""Follows what a client sends in HTTP/2, just far enough to know which of its messages have not ended."""

_PREFACE, _FRAME_HEAD, _MESSAGE_HEAD = 24, 9, 5  # bytes
_DATA, _HEADERS, _RESET, _END_STREAM, _PADDED = 0, 1, 3, 1, 8
_STEPS_AT_ONCE = 256


class _Message:
    """`size` is what its `head` announces, and `come` counts both."""

    head, size, come = b"", 0, 0


class Uploads:
    def __init__(self) -> None:
        self.held = 0  # the bytes that have come of them
        self.has_new_call = False  # whether the latest `take` has stopped because one begins
        self._messages: dict[int, _Message] = {}  # by stream
        self._head, self._skip = b"", _PREFACE
        self._stream = self._left = 0  # of the DATA frame that is coming
        self._is_last = False

    @property
    def largest(self) -> int:
        """The bytes that any of them has announced."""
        return max((each.size for each in self._messages.values()), default=0)

    def take(self, data: memoryview) -> int:
        """How many bytes it has taken. It stops before the headers of a new call, and after many small frames."""
        at, self.has_new_call = 0, False
        for _ in range(_STEPS_AT_ONCE):
            if at == len(data) or self.has_new_call:
                break
            if self._left:
                at = self._take_data(data, at)
            elif self._skip:
                size = min(self._skip, len(data) - at)
                at, self._skip = at + size, self._skip - size
            else:
                size = min(max(1, _FRAME_HEAD - len(self._head)), len(data) - at)
                self._head, at = self._head + data[at : at + size], at + size
                if len(self._head) >= _FRAME_HEAD:
                    self._take_head(self._head)
        return at

    def _take_head(self, head: bytes) -> None:
        length, kind, flags = int.from_bytes(head[:3]), head[3], head[4]
        if kind == _DATA and flags & _PADDED and length:
            if len(head) == _FRAME_HEAD:  # the size of the padding follows
                return
            self._skip = min(head[_FRAME_HEAD], length - 1)
            self._left = length - 1 - self._skip
        else:
            self._left, self._skip = (length, 0) if kind == _DATA else (0, length)
        self._head, self._stream = b"", int.from_bytes(head[5:_FRAME_HEAD]) & 0x7FFFFFFF
        self._is_last = kind == _RESET or (kind == _DATA and bool(flags & _END_STREAM))
        self.has_new_call = kind == _HEADERS
        if self._is_last and not self._left:
            self._end()

    def _take_data(self, data: memoryview, at: int) -> int:
        message = self._messages.get(self._stream) or self._messages.setdefault(self._stream, _Message())
        is_head = message.come < _MESSAGE_HEAD
        size = min(self._left, len(data) - at, _MESSAGE_HEAD + (0 if is_head else message.size) - message.come)
        message.come, self.held, self._left = message.come + size, self.held + size, self._left - size
        if is_head:
            message.head += data[at : at + size]
            message.size = int.from_bytes(message.head[1:]) if message.come == _MESSAGE_HEAD else 0
        if message.come == _MESSAGE_HEAD + message.size or (self._is_last and not self._left):
            self._end()
        return at + size

    def _end(self) -> None:
        if message := self._messages.pop(self._stream, None):
            self.held -= message.come

    def __len__(self) -> int:
        return len(self._messages)
