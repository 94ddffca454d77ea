import psutil
import pytest

from rl_core.system.memory import available_bytes

VERSION_2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/memory.max": "1000",
    "sys/fs/cgroup/job/memory.current": "700",
    "sys/fs/cgroup/job/memory.stat": "anon 500\nshmem 50\nactive_file 100\ninactive_file 50",
}
# A container sees its own group at the top, whatever path the host has for it.
VERSION_1 = {
    "proc/self/cgroup": "5:cpu,cpuacct:/pods/a\n4:memory:/pods/a",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
    "sys/fs/cgroup/memory/memory.stat": "active_file 1\ntotal_active_file 100\ntotal_inactive_file 50",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_a_control_groups_limit_counts_and_its_page_cache_does_not(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_bytes(tmp_path) == 450


def test_without_control_groups_the_hosts_memory_counts(tmp_path, monkeypatch):
    memory = psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert available_bytes(tmp_path) == memory.available
