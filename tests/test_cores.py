"""The count of usable cores, on made-up /proc and cgroup trees."""

import os

import pytest

from mmserve.cores import usable_cores

DISK = "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"


def v2_mount(top="/", place="/sys/fs/cgroup"):
    return f"30 22 0:26 {top} {place} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def v1_mount(controllers, top="/"):
    return f"31 22 0:27 {top} /sys/fs/cgroup/{controllers} ro - cgroup cgroup rw,{controllers}"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.fixture(autouse=True)
def sixteen_of_64_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cores(tmp_path):
    def count(cgroups, mounts, limits):
        files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
        files |= {"proc/self/cgroup": cgroups, "proc/self/mountinfo": "\n".join([DISK, *mounts])}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return usable_cores(tmp_path)

    return count


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("400000 100000", 4),
        ("100000 50000", 2),
        ("290000 100000", 2),
        ("50000 100000", 1),
        ("3200000 100000", 16),
        ("max 100000", 16),
        ("400000 0", 16),
        ("", 16),
    ],
)
def test_a_containers_quota_is_rounded_down(cores, limit, expected):
    assert cores("0::/", [v2_mount()], {"cpu.max": limit}) == expected


@pytest.mark.parametrize("tightest", [".", "pods", "pods/a:b", "pods/a:b/app"])
def test_the_tightest_ancestor_decides(cores, tightest):
    limits = {"pods/cpu.max": "800000 100000", "pods/a:b/app/cpu.max": "max 100000"}
    limits |= {"pods/other/cpu.max": "100000 100000", f"{tightest}/cpu.max": "300000 100000"}
    assert cores("0::/pods/a:b/app", [v2_mount()], limits) == 3


@pytest.mark.parametrize(("quota", "expected"), [(250000, 2), (-1, 6)])
def test_version_1_beside_an_empty_version_2(cores, quota, expected):
    cgroups = "4:cpu,cpuacct:/jobs/7\n3:cpuset:/other\n0::/other"
    mounts = [v1_mount("cpuset"), v1_mount("cpu,cpuacct"), v2_mount(place="/sys/fs/cgroup/unified")]
    limits = v1_quota("cpu,cpuacct/jobs", 600000) | v1_quota("cpu,cpuacct/jobs/7", quota)
    assert cores(cgroups, mounts, limits | v1_quota("cpu,cpuacct/other", 100000)) == expected


def test_a_mount_of_a_subtree_with_an_escaped_name(cores):
    mount = v1_mount("cpu", top=r"/docker/a\134x2db")
    limits = v1_quota("cpu", 500000) | v1_quota("cpu/inner", 400000)
    assert cores(r"1:cpu:/docker/a\x2db/inner", [mount], limits) == 4


@pytest.mark.parametrize(("own", "top"), [("/mine", "/theirs"), ("/../mine", "/")])
def test_the_quota_of_a_cgroup_that_does_not_hold_the_process_is_ignored(cores, own, top):
    assert cores(f"0::{own}", [v2_mount(top)], {"cpu.max": "200000 100000"}) == 16


def test_without_proc_or_a_mask_all_cores_count(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert usable_cores(tmp_path) == 64


def test_a_mask_that_openmp_has_narrowed_is_no_limit(cores, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "close")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
    assert cores("0::/", [v2_mount()], {"cpu.max": "400000 100000"}) == 4
