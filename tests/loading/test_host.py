"""Cores, memory and addresses, as launchers and control groups give them out."""

import os
import socket
from datetime import timedelta

import pytest
import torch.distributed as dist

from flash_data.loading.run import ranks
from flash_data.loading.run.executors import default_workers
from flash_data.support import host


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A node of 112 cores and 1 TB. Returns a function that writes its files."""
    monkeypatch.setattr(host, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "cpu_count", lambda: 112)

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("proc/meminfo", f"MemAvailable: {10**9} kB\n")
    return write


SLURM = {"SLURM_JOB_ID": "1", "SLURM_NTASKS_PER_NODE": "8"}


@pytest.mark.parametrize(
    ("bound", "environment", "workers"),
    [
        (12, SLURM | {"SLURM_CPUS_PER_GPU": "12"}, 11),
        (12, SLURM | {"SLURM_CPUS_PER_TASK": "11"}, 10),
        (24, SLURM | {"SLURM_CPUS_PER_TASK": "12", "SLURM_CPUS_ON_NODE": "112"}, 13),
        (12, SLURM | {"SLURM_CPUS_ON_NODE": "96"}, 11),
        (96, SLURM | {"SLURM_CPUS_ON_NODE": "96"}, 11),
        (96, {"SLURM_JOB_ID": "1", "SLURM_CPUS_PER_TASK": "96", "LOCAL_WORLD_SIZE": "8"}, 11),
        (14, {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 13),
        (56, {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 13),
        (14, {"LOCAL_WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "x"}, 13),
        (16, {"LOCAL_WORLD_SIZE": "8"}, 2),
        (112, {}, 111),
    ],
)
def test_a_rank_gets_its_share_of_the_cores(machine, monkeypatch, bound, environment, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(112 if process else bound))
    monkeypatch.setattr(os, "environ", environment)
    assert default_workers() == workers


def test_limits_of_any_control_group_above_the_process_count(machine, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    machine("proc/self/cgroup", "0::/slurm/job_7/step_0\n")
    machine("cgroup/slurm/job_7/step_0/memory.max", "max\n")
    machine("cgroup/slurm/job_7/step_0/cpu.max", "max 100000\n")
    assert host.available_memory() == 1024 * 10**9
    machine("cgroup/slurm/job_7/memory.max", "64000\n")
    machine("cgroup/slurm/job_7/memory.stat", "anon 3000\nshmem 1000\n")
    machine("cgroup/slurm/cpu.max", "2350000 100000\n")
    assert host.available_memory() == 60_000
    assert [default_workers(ranks) for ranks in (8, 2, 1, 48)] == [3, 11, 23, 1]

    machine("proc/self/cgroup", "4:memory:/slurm/job_8\n3:cpu,cpuacct:/\n")
    machine("cgroup/memory/slurm/job_8/memory.limit_in_bytes", "5000\n")
    machine("cgroup/memory/slurm/job_8/memory.stat", "total_rss 1000\ntotal_shmem 0\n")
    assert host.available_memory() == 4000


def test_the_first_host_learns_its_address_from_the_others(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.1.1")
    assert ranks._master_address() == ""
    store = dist.HashStore()
    store.set("master/0", ""), store.set("master/1", "")
    assert ranks._address_towards_master(store, 0, 2, timedelta(seconds=5)) is None
    store.set("master/1", "127.0.0.1")
    assert ranks._address_towards_master(store, 0, 2, timedelta(seconds=5)) == "127.0.0.1"


def test_gloo_follows_nccls_interface(monkeypatch):
    loopback = socket.if_indextoname(1)
    for wanted, found in [
        (f"nope,{loopback[0]}", loopback),
        (f"={loopback[0]}", None),
        (f"^{loopback}", None),
    ]:
        monkeypatch.setenv("NCCL_SOCKET_IFNAME", wanted)
        assert ranks._nccl_interface() == found
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", loopback)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert ranks.gloo_group(dist.HashStore(), 0, 1, timedelta(seconds=5)).size() == 1
