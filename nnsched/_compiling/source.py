"""The caller's hold on a model's files. Through it the helper reads them, even after they are renamed or deleted.

A model is known by its content. So that a warm compile need not read it, the cache remembers each large file's digest
for as long as the file's identity, size, times and a sample of its bytes stay the same. A write through a memory map
changes those times only if its page is clean, so the first compile has the file written to disk. That cannot be done on
tmpfs, where a file is hashed every time.
"""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Sequence

import anyio
import msgspec

from nnsched._cache import Cache
from nnsched._errors import FilesWantedError, InvalidModelError, ResourceExhaustedError, refusal
from nnsched._graph import LoadOptions, WholeFormat
from nnsched._os.descriptors import Descriptor, Memfd, make_times_telling, pin, reading, write_whole
from nnsched._os.held import SMALL
from nnsched._planning import tokens
from nnsched._planning.setup import DeviceConfig
from nnsched._protocol import to_helper
from nnsched._protocol.client import ModelData, ModelFiles, companion_location, path_of

# Some models have a file for each weight. The rest of theirs are opened by name.
_MOST_HELD = 16
_LARGEST_MODEL = 1 << 31  # the helper says what is wrong with a larger one
# The clock of files may be this coarse, so a newer file could change again without a sign of it.
_SETTLED_NS = 2_000_000_000
_SAMPLES, _SAMPLE_BYTES = 16, 4096


class Source:
    """Every method but `request` and the properties may block. `where` names the model in errors."""

    def __init__(self, given: ModelData, cache: Cache | None = None) -> None:
        self.where, self.options, model = given.where, given.options, given.content
        self._cache = cache
        self.streams = given.streams
        self._path: str | None = None
        self._held: dict[str, Descriptor] = {}
        self._digests: dict[bytes, bytes] = {}  # by fingerprint
        self._key: bytes | None = None  # of its summary, as of the last `recall`
        self._file: Descriptor | bytes
        self._can_ask = isinstance(model, ModelFiles) and model.external is not None
        try:
            if isinstance(model, ModelFiles):
                self._file, self._held = self._read_if_small(model.model), dict(model.external or {})
            elif isinstance(model, str):
                self._file = self._read_if_small(pin(model))
                self._path = model if os.path.isabs(model) else f"{os.getcwd()}/{model}"
            else:
                self._file = bytes(model) if memoryview(model).nbytes <= SMALL else self._copy(model)
            self._first_status = _status(self._file)
        except (OSError, ValueError) as error:
            raise refusal(f"{self.where}: cannot read it", error, InvalidModelError) from None

    @property
    def file(self) -> Descriptor:
        """Only for a source that `is_worth_loading_as_it_is`. A small one is held as bytes."""
        assert isinstance(self._file, Descriptor)
        return self._file

    @property
    def descriptors(self) -> list[Descriptor]:
        return [each for each in (self._file, *self._held.values()) if isinstance(each, Descriptor)]

    @property
    def is_worth_loading_as_it_is(self) -> bool:
        """It is large, and the caller has asked for no change to its inputs or outputs."""
        is_large = self._first_status is not None and SMALL < self._first_status[0] <= _LARGEST_MODEL
        return is_large and msgspec.structs.replace(self.options, verbatim=False) == LoadOptions()

    def is_untouched(self) -> bool:
        """Whether the file has the size and the times that it had when this was made."""
        with contextlib.suppress(OSError):
            return self._first_status == _status(self._file)
        return False

    def is_new(self) -> bool:
        """Whether it is a large file that the cache has not seen, and so is likely to be compiled from scratch."""
        with contextlib.suppress(OSError):
            if isinstance(self._file, Descriptor) and self._is_file(self._file, _LARGEST_MODEL):
                fingerprint = _fingerprint(self._file)
                return (
                    fingerprint is not None
                    and fingerprint not in self._digests
                    and not (self._cache and self._cache.get(fingerprint))
                )
        return False

    def recall(self) -> tuple[to_helper.Summary, bytes] | None:
        """What the cache knows of the model, and a digest of it with its weights."""
        self._key = None
        with contextlib.suppress(OSError):  # the helper will say what is wrong
            self._key = self._summary_key()
            entry = self._cache.get(tokens.digest("summary", self._key)) if self._cache and self._key else None
            if entry:
                summary = msgspec.msgpack.decode(entry.data, type=to_helper.Summary)
                self._check_has(summary.external)
                return summary, _combined(self._key, [self._digest(self._external(each)) for each in summary.external])
        return None

    def identity(self) -> bytes:
        """What `confirm` will give, if the files that it holds are those that the model needs."""
        try:
            return _combined(self._summary_key(), [self._digest(self._held[each]) for each in sorted(self._held)])
        except OSError as error:
            raise refusal(f"{self.where}: cannot read it", error, InvalidModelError) from None

    def request(self, into: Memfd, devices: Sequence[DeviceConfig] = ()) -> tuple[to_helper.Load, list[Descriptor]]:
        file = self._copy(self._file) if isinstance(self._file, bytes) else self._file
        folder = None if self._path is None else os.fsencode(os.path.dirname(self._path))
        load = to_helper.Load(
            folder, list(self._held), self.options, self._can_ask, list(devices), os.fsencode(self.where)
        )
        return load, [into, file, *self._held.values()]

    def confirm(self, loaded: to_helper.Loaded) -> bytes:
        """The digest of what the helper has loaded.

        It raises if a file has changed since it was hashed, or one model could be cached under the name of another.
        """
        digests = []
        self._check_has(loaded.summary.external)
        try:
            is_same = self._key is not None and (isinstance(self._file, Memfd) or self._key == self._summary_key())
            for location in loaded.summary.external:
                file = self._external(location)
                digests.append(self._digest(file))
                status = os.fstat(file.fileno())
                is_same &= loaded.seen[location] == (status.st_ino, status.st_size, status.st_mtime_ns)
        except OSError as error:
            raise refusal(f"{self.where}: cannot read it", error, InvalidModelError) from None
        if not is_same or self._key is None:
            raise InvalidModelError(f"{self.where} changed while it was being read")
        if self._cache:
            self._cache.put(tokens.digest("summary", self._key), msgspec.msgpack.encode(loaded.summary))
        return _combined(self._key, digests)

    def note_whole(self, summary: to_helper.Summary) -> None:
        """Caches the format of a whole model, so that its next compile needs no helper to recognise it."""
        with contextlib.suppress(OSError):
            if self._cache and self._key and self._key == self._summary_key():
                self._cache.put(tokens.digest("summary", self._key), msgspec.msgpack.encode(summary))

    def whole_files(self, format: WholeFormat) -> list[Descriptor | bytes]:
        """The model's own, and then its companions."""
        files: list[Descriptor | bytes] = [self._file]
        locations = list(map(companion_location, format.companions))
        if locations and self._path is None and not self._can_ask:
            others = " and ".join(format.companions)
            raise InvalidModelError(f"{self.where}: it is {format.title}; pass its path, so that its {others} is found")
        self._check_has(locations)
        for location in locations:
            try:
                files.append(self._external(location))
            except OSError as error:
                subject = f"{self.where}: it is {format.title}, and needs {path_of(location, self._path or '')!r}"
                raise refusal(subject, error, InvalidModelError) from None
        return files

    def digests(self, files: Sequence[Descriptor | bytes]) -> list[bytes]:
        """Raises `OSError`."""
        return [hashlib.sha256(each).digest() if isinstance(each, bytes) else self._digest(each) for each in files]

    def whole_identity(self, format: WholeFormat, digests: Sequence[bytes]) -> bytes:
        """As `identity` has it, from the digests of its `whole_files`."""
        companions = sorted(zip(format.companions, digests[1:], strict=True))
        return _combined(_combined(self.options, digests[0]), [digest for _, digest in companions])

    def _read_if_small(self, file: Descriptor) -> Descriptor | bytes:
        if not self._is_file(file, SMALL):
            return file
        with reading(file.fileno()) as opened:
            return opened.read()

    def _check_has(self, locations: list[str]) -> None:
        if self._can_ask and not self._held.keys() >= set(locations):
            raise FilesWantedError(locations)

    def _summary_key(self) -> bytes | None:
        if isinstance(self._file, bytes):
            return _combined(self.options, hashlib.sha256(self._file).digest())
        is_sound = self._is_file(self._file, _LARGEST_MODEL)
        return _combined(self.options, self._digest(self._file)) if is_sound else None

    def _external(self, location: str) -> Descriptor:
        if location in self._held:
            return self._held[location]
        path = self._path and path_of(location, self._path)
        if path is None:
            raise FileNotFoundError(location)
        file = pin(path)
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise FileNotFoundError(location)
        if len(self._held) < _MOST_HELD:
            self._held[location] = file
        return file

    def _digest(self, file: Descriptor) -> bytes:
        fd = file.fileno()
        fingerprint = _fingerprint(file)
        if fingerprint is None:
            return sha256(fd)
        if fingerprint in self._digests:
            return self._digests[fingerprint]
        entry = self._cache.get(fingerprint) if self._cache else None
        if entry:
            return entry.data
        is_lasting, digest = make_times_telling(fd), sha256(fd)  # in this order, so that no write falls between
        if is_lasting:
            self._digests[fingerprint] = digest
            if self._cache:
                self._cache.put(fingerprint, digest)
        return digest

    @staticmethod
    def _is_file(file: Descriptor, most_bytes: int) -> bool:
        status = os.fstat(file.fileno())
        return stat.S_ISREG(status.st_mode) and status.st_size <= most_bytes

    def _copy(self, data: bytes | bytearray | memoryview) -> Descriptor:
        copy = Memfd("source")
        try:
            write_whole(copy.fileno(), data)
        except OSError as error:
            raise ResourceExhaustedError(f"cannot copy {self.where}: {error}") from None
        return copy


def first_intact(sources: Sequence[Source], digest: bytes) -> Source:
    """One whose files still hold that model; or else the first, which will say what is wrong. It blocks."""
    for source in sources:
        with contextlib.suppress(InvalidModelError):
            if source.identity() == digest:
                return source
    return sources[0]


def sha256(fd: int) -> bytes:
    """In a thread of the event loop's. That ends with its compile, however large the file is."""
    digest = hashlib.sha256()
    with reading(fd) as file:
        while chunk := file.read(1 << 20):
            anyio.from_thread.check_cancelled()
            digest.update(chunk)
    return digest.digest()


def _combined(*parts: object) -> bytes:
    """Unlike a name in the cache, it is the same in every release, so a program can compare it across an upgrade."""
    return hashlib.sha256(msgspec.msgpack.encode(parts, order="sorted")).digest()


def _status(file: Descriptor | bytes) -> tuple[int, int, int] | None:
    """The size and the times of a regular file."""
    status = os.fstat(file.fileno()) if isinstance(file, Descriptor) else None
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns) if status and stat.S_ISREG(status.st_mode) else None


def _fingerprint(file: Descriptor) -> bytes | None:
    """A cheap stand-in for the file's content, or None for a file that is better read: a small or a very new one.

    Once `make_times_telling` has been called, the content cannot change unless this does.
    """
    status = os.fstat(file.fileno())
    if status.st_size <= SMALL or isinstance(file, Memfd) or time.time_ns() - status.st_ctime_ns < _SETTLED_NS:
        return None
    # In a read-only image, a new model may have the old one's number, size and times.
    with reading(file.fileno()) as opened:
        offsets = range(0, status.st_size, status.st_size // _SAMPLES)
        samples = [os.pread(opened.fileno(), _SAMPLE_BYTES, offset) for offset in offsets]
    times = status.st_mtime_ns, status.st_ctime_ns
    return tokens.digest("file", status.st_dev, status.st_ino, status.st_size, times, samples)
