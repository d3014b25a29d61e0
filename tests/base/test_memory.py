import math
import types

import pytest

from jaxckpt._base import memory

GiB = 1 << 30
ONE = "Allocation (size=107374182400) would exceed memory (size=17179869184) :: #allocation7 "


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Ran out of memory in memory space hbm. Used 49.25G of 32.00G hbm.", 49.25 * GiB),
        ("the total memory required for HLO temporaries (20.5G) exceeds available HBM", 20.5 * GiB),
        (
            "TPU TensorCore Hbm usage: 34.5G, SparseCore Hbm usage 512M, exceeding available "
            "bytes: 15.75G",
            35 * GiB,
        ),
        (ONE + "[shape = 'u8[327680,327680]{1,0}', space=hbm, size = 0xffff]", 100 * GiB + 7),
        (ONE + "[shape = 'u8[327680,327680]{1,0}', space=vmem, size = 0xffff]", None),
        ("Ran out of memory in memory space vmem. Used 20.1M of 16.0M vmem.", None),
    ],
)
def test_each_of_a_tpus_refusals_gives_its_bytes(message, expected):
    found = memory.refused_memory(f"RESOURCE_EXHAUSTED: {message}", ends=7)
    assert found == (expected and math.ceil(expected))
    assert memory.refused_memory(f"INTERNAL: {message}") is None


V1 = "31 23 0:27 {} /sys/fs/cgroup/memory rw,nosuid shared:9 - cgroup cgroup rw,memory\n"
V2 = "30 23 0:26 {} /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw\n"
SYSTEMS = {
    "a container, whose page cache can be dropped": (
        {
            "proc/self/cgroup": "0::/\n",
            "proc/self/mountinfo": V2.format("/"),
            "sys/fs/cgroup/memory.max": "1000\n",
            "sys/fs/cgroup/memory.high": "max\n",
            "sys/fs/cgroup/memory.current": "700\n",
            "sys/fs/cgroup/memory.stat": "anon 400\ninactive_file 300\n",
        },
        600,
    ),
    "a Slurm task, whose limit is its job's": (
        {
            "proc/self/cgroup": "0::/job/step/task\n",
            "proc/self/mountinfo": V2.format("/"),
            "sys/fs/cgroup/job/step/task/memory.max": "max\n",
            "sys/fs/cgroup/job/memory.max": "1000\n",
            "sys/fs/cgroup/job/memory.high": "900\n",
            "sys/fs/cgroup/job/memory.current": "100\n",
        },
        800,
    ),
    "Docker on the first version": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
            "proc/self/mountinfo": V1.format("/docker/a"),
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "500\n",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200\n",
        },
        700,
    ),
    "a group that is over its limit": (
        {
            "proc/self/cgroup": "0::/\n",
            "proc/self/mountinfo": V2.format("/"),
            "sys/fs/cgroup/memory.high": "1000\n",
            "sys/fs/cgroup/memory.current": "1200\n",
        },
        0,
    ),
    "no cgroups": ({}, 5000),
}


@pytest.mark.parametrize("system", SYSTEMS)
def test_host_memory_ends_at_the_cgroups_limit(system, tmp_path, monkeypatch):
    files, expected = SYSTEMS[system]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    headroom = memory.cgroup_headroom
    monkeypatch.setattr(memory, "cgroup_headroom", lambda: headroom(tmp_path))
    host = types.SimpleNamespace(available=5000)
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: host)
    assert memory.available_host_memory() == expected
