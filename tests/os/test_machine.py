import pytest

from nnsched._os.machine import physical_cores, quotas, usable_memory

V2 = "30 1 0:26 {} /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"
V1 = "31 1 0:27 {} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("group", "mount", "files", "expected"),
    [
        ("0::/a/b", V2.format("/"), {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, [2]),
        ("0::/", V2.format("/"), {"cpu.max": "50000 100000"}, [0]),
        ("0::/../other", V2.format("/mine"), {"cpu.max": "100000 100000"}, []),
        ("2:cpu,cpuacct:/box", V1.format("/box"), {"cpu,cpuacct/cpu.cfs_quota_us": "300000"}, [3]),
        ("2:cpu,cpuacct:/", V1.format("/"), {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, []),
    ],
)
def test_quotas(tmp_path, group, mount, files, expected):
    files = {
        f"sys/fs/cgroup/{name}": text for name, text in (files | {"cpu,cpuacct/cpu.cfs_period_us": "100000"}).items()
    }
    write(tmp_path, files | {"proc/self/cgroup": f"5:memory:/x\n{group}", "proc/self/mountinfo": mount})
    assert list(quotas(tmp_path)) == expected


@pytest.mark.parametrize(
    ("group", "mount", "files"),
    [
        ("0::/a/b", V2.format("/"), {"a/b/memory.max": "max", "a/memory.max": "4096"}),
        ("5:memory:/", V1.format("/").replace("cpu,cpuacct", "memory"), {"memory/memory.limit_in_bytes": "4096"}),
        ("0::/a", V2.format("/"), {"a/memory.max": "max", "a/memory.high": "4096"}),
        (
            "5:memory:/task/one",
            V1.format("/task/one").replace("cpu,cpuacct", "memory"),
            {"memory/memory.limit_in_bytes": str(2**63), "memory/memory.stat": "rss 7\nhierarchical_memory_limit 4096"},
        ),
        ("0::/a\\x2db c\u2028/d", V2.format("/a\\134x2db\\040c\u2028"), {"d/memory.max": "4096"}),
    ],
)
def test_the_memory_of_a_control_group(tmp_path, group, mount, files):
    assert usable_memory(tmp_path) > 1 << 27
    write(tmp_path, {"proc/self/cgroup": group, "proc/self/mountinfo": mount})
    write(tmp_path / "sys/fs/cgroup", files)
    assert usable_memory(tmp_path) == 4096


def test_the_threads_of_one_core_count_once(tmp_path):
    siblings = {f"cpu{number}/topology/thread_siblings_list": f"{number % 4},{number % 4 + 4}" for number in range(8)}
    write(tmp_path / "sys/devices/system/cpu", siblings)
    assert [physical_cores(logical, tmp_path) for logical in (range(8), [0, 4], [0, 1], [8, 9])] == [4, 1, 2, 2]
