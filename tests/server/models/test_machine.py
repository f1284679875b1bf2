"""The cores and memory that a container may use."""

import pytest

from v2serve.server.models.machine import Machine

GB = 1 << 30


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": str(GB)}, 2),
        ("0::/pod/box", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000", "pod/memory.max": str(GB)}, 1),
        ("0::/", {"cpu.max": "max 100000", "memory.max": str(GB)}, 64),
        (
            "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x",
            {
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": str(GB),
            },
            3,
        ),
    ],
)
def test_the_containers_limits_count_not_the_nodes(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(64), raising=False)
    for name, text in {"../../../proc/self/cgroup": groups, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    machine = Machine.detect(tmp_path)
    assert (machine.cores, machine.memory) == (cores, GB)
