import pytest

from samebits import machine

V2 = {"own": "0::/pod/app", "pod/cpu.max": "50000 100000", "pod/app/cpu.max": "max 100000"}
V1 = {"own": "4:memory:/hidden\n3:cpu,cpuacct:/\n1:name=systemd:/", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    "files",
    [
        V2 | {"pod/memory.max": "max", "pod/app/memory.max": "1073741824"},
        V1 | {"cpu/cpu.cfs_quota_us": "100000", "memory/memory.limit_in_bytes": "1073741824"},
    ],
)
def test_the_tightest_enclosing_cgroup_sets_the_limits(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert (machine.usable_cores(), machine.usable_memory()) == (1, 2**30)
