import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from nnsched import _cache
from nnsched._cache import Cache
from nnsched._os import machine
from nnsched._os.descriptors import write_whole
from nnsched._os.held import SMALL, HeldFile

KEY, LARGE = bytes(32), bytes(SMALL + 1)


def put_a_part(cache, key=KEY, content=LARGE):
    write_whole((draft := cache.draft(key)).fileno(), content)
    cache.put(key, b"plan", [cache.finish(draft)])


def test_any_damage_is_a_miss(tmp_path):
    cache = Cache(tmp_path)
    cache.put(KEY, b"plan", [HeldFile(b"weights")])
    (path,) = cache.sizes()
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in [*flipped, *(whole[:length] for length in range(len(whole))), whole + b"x"]:
        path.write_bytes(damaged)
        assert cache.get(KEY) is None
    path.write_bytes(whole)
    data, (file,) = cache.get(KEY)
    assert (data, file.content) == (b"plan", b"weights")
    path.rename(path.with_stem("ff" * 32))
    assert cache.get(b"\xff" * 32) is None


def test_a_part_that_was_copied_is_good_and_one_that_was_altered_is_not(tmp_path):
    put_a_part(Cache(tmp_path / "old"))
    cache = Cache(shutil.copytree(tmp_path / "old", tmp_path / "new"))
    (file,) = cache.get(KEY).files
    assert os.pread(file.content.fileno(), len(LARGE) + 1, 0) == LARGE and not file.is_damaged
    (part,) = tmp_path.glob("new/parts/*")
    part.write_bytes(LARGE[:-1] + b"x")
    assert file.is_damaged and cache.get(KEY) is None


def test_after_a_restart_a_part_is_checked_whatever_it_looks_like(tmp_path, monkeypatch):
    put_a_part(cache := Cache(tmp_path))
    monkeypatch.setattr(_cache, "crc32", lambda fd: -1)  # what a power cut has left
    assert cache.get(KEY)
    monkeypatch.setattr(machine, "boot", lambda: "another")
    assert cache.get(KEY) is None


def test_parts_go_with_their_entries_and_a_draft_with_its_last_reference(tmp_path):
    cache = Cache(tmp_path, limit=len(LARGE) * 5 // 2)
    for number in 0, 1, 1, 2:
        put_a_part(cache, key := bytes([number]) * 32)
        os.utime(tmp_path / "entries" / f"{key.hex()}.entry", (number, number))
    put_a_part(cache, b"3" * 32, LARGE * 2)
    assert sorted(part.name[:2] for part in tmp_path.glob("parts/*")) == ["01", "02"]
    cache.clear()
    assert not list(tmp_path.glob("*/*"))


def test_a_small_draft_leaves_no_part_whoever_still_holds_it(tmp_path):
    cache = Cache(tmp_path)
    write_whole((draft := cache.draft(KEY)).fileno(), b"small")
    assert cache.finish(draft).content == b"small"
    assert not list(tmp_path.glob("parts/*"))


def test_two_compiles_of_one_model_at_once_leave_a_good_entry(tmp_path):
    cache = Cache(tmp_path)
    write_whole((later := cache.draft(KEY)).fileno(), LARGE)
    put_a_part(cache)
    cache.put(KEY, b"later", [cache.finish(later)])
    assert (cache.get(KEY).data, len(list(tmp_path.glob("parts/*")))) == (b"later", 1)


def test_it_is_private_and_a_folder_that_is_not_is_ignored(tmp_path):
    cache = Cache(tmp_path / "new")
    cache.put(KEY, b"plan")
    (path,) = cache.sizes()
    assert [mode & 0o777 for mode in (path.stat().st_mode, path.parent.stat().st_mode)] == [0o600, 0o700]
    path.parent.chmod(0o777)
    assert cache.get(KEY) is None


def test_the_least_recently_used_goes_first(tmp_path):
    cache, keys = Cache(tmp_path, limit=3500), [bytes([n]) * 32 for n in range(5)]
    for age, key in enumerate(keys[:3]):
        cache.put(key, bytes(1000))
        os.utime(tmp_path / "entries" / f"{key.hex()}.entry", (age, age))
    cache.get(keys[0])
    cache.put(keys[3], bytes(1000))
    cache.put(keys[4], bytes(3000))
    assert [cache.get(key) is not None for key in keys] == [True, False, True, True, False]


@pytest.mark.parametrize(("on_full", "status", "left"), [("SIG_IGN", 0, 0), ("SIG_DFL", -signal.SIGXFSZ, 1)])
def test_a_full_disk_or_a_kill_during_a_write(tmp_path, on_full, status, left):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    code = f"""import pathlib, signal, nnsched._cache as c
signal.signal(signal.SIGXFSZ, signal.{on_full})
c.Cache(pathlib.Path({str(tmp_path)!r})).put(bytes(32), bytes(5000))"""
    assert subprocess.run([sys.executable, "-B", "-c", code], preexec_fn=limit).returncode == status
    cache = Cache(tmp_path)
    assert (cache.get(KEY), len(cache.sizes())) == (None, left)
    cache.put(KEY, b"plan")
    assert cache.get(KEY).data == b"plan"
