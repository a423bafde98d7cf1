import os
import sys
import time

import psutil
import pytest

from benchmarks import catalogue, environments
from benchmarks.process import JobFailed
from benchmarks.runner import Runner
from tests.benchmarks import jobs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")


@pytest.fixture
def start(tmp_path):
    runner = Runner(sorted(os.sched_getaffinity(0)), work=tmp_path)
    return lambda function: runner.job("test", f"{jobs.__name__}:{function.__name__}")


def reaches(process, *states):
    for _ in range(500):
        try:
            if process.status() in states:
                return True
        except psutil.NoSuchProcess:
            return psutil.STATUS_DEAD in states
        time.sleep(0.02)
    return False


def test_workers_are_stopped_between_turns_counted_once_and_ended(start):
    with start(jobs.share_memory_with_workers) as job:
        workers = [psutil.Process(pid) for pid in job.turn(60).value]
        assert all(reaches(worker, psutil.STATUS_STOPPED) for worker in workers)
    assert jobs.SIZE < job.peak_memory < 2 * jobs.SIZE
    assert all(reaches(worker, psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE) for worker in workers)


def test_a_turn_counts_the_cpu_time_of_workers_that_have_ended(start):
    with start(jobs.burn_cpu_in_a_worker) as job:
        first, second = job.turn(60), job.turn(60)
    assert (first.value, second.value) == ("first", "second")
    assert first.cpu > 0.25 > second.cpu


@pytest.mark.parametrize(
    ("function", "timeout", "message"),
    [
        (jobs.raise_error, 60, "ZeroDivisionError"),
        (jobs.crash, 60, "status 3"),
        (jobs.hang, 0.2, "no answer"),
    ],
)
def test_failures_say_what_happened(start, function, timeout, message):
    with start(function) as job, pytest.raises(JobFailed, match=message):
        job.turn(timeout)


def test_system_packages_are_named_and_not_installed_without_root(tmp_path, monkeypatch):
    monkeypatch.setattr(environments, "ROOT", tmp_path)
    monkeypatch.setattr(environments, "WORK", tmp_path / ".bench")
    monkeypatch.setattr(environments.shutil, "which", lambda name: name)
    monkeypatch.setattr(environments, "_has_system_package", lambda package: False)
    monkeypatch.setattr(environments, "_run", lambda *arguments: pytest.fail(f"ran {arguments}"))
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert environments.ensure("spdl").missing.endswith("apt-get install -y --no-install-recommends ffmpeg")
    assert environments.find("spdl").missing


def test_every_case_is_well_formed():
    cases = [case for module in catalogue.modules() for case in catalogue.cases_of(module)]
    assert len({case.name for case in cases}) == len(cases) > 0
    makers = {}
    for case in cases:
        names = [contender.name for contender in case.contenders]
        assert len(set(names)) == len(names), case.name
        assert {name for target in case.targets for name in (target.ours, target.peer)} <= set(names), (
            case.name
        )
        assert {c.env for c in case.contenders} <= {environments.MAIN, *environments.RECIPES}, case.name
        maker = getattr(case.make_data, "func", case.make_data).__code__
        assert makers.setdefault(case.data, maker) is maker, f"two makers for the data {case.data}"
