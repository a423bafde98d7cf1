"""Runs a case: its data, then its contenders in turns."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import photos
from benchmarks.case import Case, Contender
from benchmarks.environments import MAIN, ROOT, WORK, Environment, ensure, find
from benchmarks.figures import Run, judge, summarize
from benchmarks.process import Job, JobFailed

_DATA_TIMEOUT = 1800


@dataclass
class Runner:
    """The settings of one invocation, and the environments it has used.

    Attributes:
        timeout: Seconds that a contender may take to warm up, or to end a run.
        install: Install peers that are absent, instead of showing them as missing.
    """

    cpus: list[int]
    runs: int = 3
    seconds: float = 2.5
    timeout: float = 120
    install: bool = True
    work: Path = WORK
    environments: dict[str, Environment] = field(default_factory=dict)

    def environment(self, name: str) -> Environment:
        if name not in self.environments:
            self.environments[name] = (ensure if self.install else find)(name)
        return self.environments[name]

    def job(
        self, label: str, job: str, *, env: str = MAIN, cores: int | None = None, **arguments: Any
    ) -> Job:
        log = self.work / "logs" / (re.sub(r"\W+", "-", label).strip("-") + ".log")
        return Job(job, arguments, self.environment(env), self.cpus[:cores], log)

    def data(self, module: str, case: Case) -> Path:
        """The case's data folder, made first if it is not complete."""
        folder = self.work / "data" / _data_name(case)
        with self._once(case, "made") as needed:
            if needed:
                print(f"  making {case.data}", flush=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                where = {"module": module, "case": case.name, "folder": str(folder)}
                with self.job(f"data {case.data}", "benchmarks.child:make_data", **where) as job:
                    job.turn(_DATA_TIMEOUT)
        return folder

    def forget_data(self, case: Case) -> None:
        shutil.rmtree(self.work / "data" / f"{_data_name(case)}.done", ignore_errors=True)

    def prepare(self, module: str, case: Case) -> dict[str, dict[str, str]]:
        """Make and convert the data. Returns why each contender that cannot run cannot."""
        if case.gpu and not Path("/dev/nvidiactl").exists():
            return {contender.name: {"missing": "no GPU"} for contender in case.contenders}
        try:
            folder = self.data(module, case)
        except JobFailed as error:
            return {contender.name: _failure(f"making the data: {error}") for contender in case.contenders}
        absent = {}
        for contender in case.contenders:
            if missing := self.environment(contender.env).missing:
                absent[contender.name] = {"missing": missing}
            elif (contender.cores or 0) > len(self.cpus):
                absent[contender.name] = {"missing": f"needs {contender.cores} cores"}
            elif contender.prepare:
                try:
                    self._convert(module, case, contender, folder)
                except JobFailed as error:
                    absent[contender.name] = _failure(f"converting the data: {error}")
        return absent

    def run(self, module: str, case: Case) -> dict[str, Any]:
        """The case's entry in results.json."""
        results: dict[str, dict[str, Any]] = self.prepare(module, case)
        ready = [contender for contender in case.contenders if contender.name not in results]
        if ready:
            warm_page_cache(self.work / "data" / _data_name(case))
            results |= self._compete(module, case, ready)
        contenders = {contender.name: results[contender.name] for contender in case.contenders}
        return {
            "module": module,
            "title": case.title,
            "note": f"{case.note} {photos.described()}" if case.takes_photos else case.note,
            "unit": case.unit,
            "contenders": contenders,
            "targets": [judge(target, contenders) for target in case.targets],
        }

    def _compete(self, module: str, case: Case, contenders: list[Contender]) -> dict[str, dict[str, Any]]:
        failures: dict[str, dict[str, Any]] = {}
        first_batch: dict[str, float] = {}
        runs: dict[str, list[Run]] = {contender.name: [] for contender in contenders}
        with contextlib.ExitStack() as stack:
            jobs = {c.name: stack.enter_context(self._contender_job(module, case, c)) for c in contenders}
            for number in range(self.runs + 1):
                # The order flips, so that a machine that speeds up or slows down favours nobody.
                for name in list(jobs)[:: -1 if number % 2 else 1]:
                    if name in failures or self._has_had_its_time(runs[name]):
                        continue
                    try:
                        turn = jobs[name].turn(self.timeout + self.seconds)
                    except JobFailed as error:
                        failures[name] = _failure(str(error))
                        continue
                    if number == 0:
                        first_batch[name] = turn.value
                    else:
                        runs[name].append(Run(*turn))
            for job in jobs.values():
                job.dismiss()
        return {
            name: failures.get(name)
            or {
                **summarize(runs[name], os.cpu_count() or 1),
                "first_batch": first_batch[name],
                "peak_memory": job.peak_memory,
            }
            for name, job in jobs.items()
        }

    def _has_had_its_time(self, runs: list[Run]) -> bool:
        """Where a single batch takes longer than a run should, there are fewer runs."""
        return sum(run.seconds for run in runs) > 1.5 * self.runs * self.seconds

    def _contender_job(self, module: str, case: Case, contender: Contender) -> Job:
        return self.job(
            f"{case.name} {contender.name}",
            "benchmarks.child:contend",
            env=contender.env,
            cores=contender.cores,
            module=module,
            case=case.name,
            contender=contender.name,
            folder=str(self.work / "data" / _data_name(case)),
            seconds=self.seconds,
        )

    def _convert(self, module: str, case: Case, contender: Contender, folder: Path) -> None:
        step = getattr(contender.prepare, "__name__", "<")
        if "<" in step:  # a lambda or partial, which other contenders cannot be known to share
            step = re.sub(r"\W+", "-", f"{case.name} {contender.name}")
        with self._once(case, f"{contender.env}-{step}") as needed:
            if needed:
                print(f"  converting {case.data} for {contender.name}", flush=True)
                where = {
                    "module": module,
                    "case": case.name,
                    "contender": contender.name,
                    "folder": str(folder),
                }
                label = f"data {case.data} {contender.name}"
                with self.job(label, "benchmarks.child:prepare", env=contender.env, **where) as job:
                    job.turn(_DATA_TIMEOUT)

    @contextlib.contextmanager
    def _once(self, case: Case, step: str) -> Iterator[bool]:
        """Whether a step on the data is still to do. It counts as done only if the block ends normally."""
        marker = self.work / "data" / f"{_data_name(case)}.done" / step
        marker.parent.mkdir(parents=True, exist_ok=True)
        with (marker.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if step == "made" and not (self.work / "data" / _data_name(case)).exists():
                marker.unlink(missing_ok=True)
            needed = not marker.exists()
            if step == "made" and needed:
                for stale in set(marker.parent.iterdir()) - {Path(lock.name)}:
                    stale.unlink()
            yield needed
            if needed:
                os.sync()  # or the writing would go on during the timed runs
                marker.touch()


def _data_name(case: Case) -> str:
    given = photos.given() if case.takes_photos else None
    return case.data if given is None else f"{case.data}-{zlib.crc32(bytes(given)):08x}"


def warm_page_cache(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in {path.stat().st_ino: path for path in folder.rglob("*") if path.is_file()}.values():
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def without_paths(message: str) -> str:
    """The first line of an error, fit for publishing."""
    line = (message.strip().splitlines() or [""])[0]
    for folder in (ROOT, sys.prefix, sys.base_prefix, Path.home()):
        line = line.replace(f"{folder}/", "")
    return re.sub(r"(?<![\w.:/])/(?:[^\s/'\"]+/)+", "", line)[:200]


def _failure(message: str) -> dict[str, str]:
    return {"failed": without_paths(message)}
