"""Limits on memory and cores, read from a folder that is laid out as Linux would have it."""

import pytest

from triolet._system._cgroups import free_bytes, usable_cores

V2 = {"proc/self/cgroup": "0::/pod/box"}
BOX = "sys/fs/cgroup/pod/box/"


def lay_out(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content + "\n", errors="surrogateescape")
    return root


MEMORY = {
    "version 2, set on a parent": {
        **V2,
        BOX + "memory.max": "max",
        BOX + "memory.current": "100",
        BOX + "memory.stat": "inactive_file 0",
        "sys/fs/cgroup/pod/memory.max": "1000",
        "sys/fs/cgroup/pod/memory.current": "400",
        "sys/fs/cgroup/pod/memory.stat": "anon 300\ninactive_file 100",
    },
    "version 1, in a container": {
        "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/not-visible-inside",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "400",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 7\ntotal_inactive_file 100",
    },
    "memory.high": {
        **V2,
        BOX + "memory.max": "5000",
        BOX + "memory.high": "1000",
        BOX + "memory.current": "300",
    },
    "a page cache that was read a moment ago": {
        **V2,
        BOX + "memory.max": "1000",
        BOX + "memory.current": "1000",
        BOX + "memory.stat": "anon 200\nshmem 100\nfile 800\nactive_file 650\ninactive_file 50",
    },
    "odd lines beside the limit": {
        "proc/self/cgroup": "nonsense\n\n3:name=\udcff:/\n0::/pod/box",
        BOX + "memory.max": "700",
        BOX + "memory.high": "",
        BOX + "memory.stat": "three words here\nactive_file many",
    },
}


@pytest.mark.parametrize("files", MEMORY.values(), ids=MEMORY)
def test_free_memory_respects_cgroups(tmp_path, files):
    assert free_bytes(lay_out(tmp_path, files)) == 700


def test_a_group_that_is_over_its_limit_has_nothing_free(tmp_path):
    files = {**V2, BOX + "memory.high": "100", BOX + "memory.current": "300"}
    assert free_bytes(lay_out(tmp_path, files)) == 0


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({**V2, BOX + "cpu.max": "max 100000", "sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
        (
            {
                "proc/self/cgroup": "4:cpuset:/\n3:cpu,cpuacct:/pod/box",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
                "sys/fs/cgroup/cpu,cpuacct/pod/box/cpu.cfs_quota_us": "200000",
                "sys/fs/cgroup/cpu,cpuacct/pod/box/cpu.cfs_period_us": "100000",
            },
            2,
        ),
        ({**V2, BOX + "cpu.max": "10000 100000"}, 1),
        ({**V2, BOX + "cpu.max": "5 0"}, 8),
        ({}, 8),
    ],
    ids=["version 2", "version 1, nested", "a tenth of a core", "no period", "no cgroups"],
)
def test_cores_respect_cgroups(tmp_path, monkeypatch, files, count):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16))
    assert usable_cores(lay_out(tmp_path, files)) == count
