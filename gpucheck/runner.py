"""Run cases within their time limits, and write the report after each."""

import fnmatch
import json
import os
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from gpucheck import processes, report
from gpucheck.bench import Bench, Skipped


@dataclass
class Case:
    function: Callable[[Bench], None]
    seconds: float = 180
    alone: bool = False  # Nothing else runs beside it, as it is timed.

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def summary(self) -> str:
        return (self.function.__doc__ or "").partition("\n")[0]


def choose(cases: list[Case], patterns: list[str]) -> list[Case]:
    names = [case.name for case in cases]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise ValueError(f"no case is called '{pattern}'. Choose from: {', '.join(names)}.")
    return [case for case in cases if any(fnmatch.fnmatch(case.name, each) for each in patterns or ["*"])]


@dataclass
class _Running:
    case: Case
    process: BaseProcess
    started: float
    deadline: float


@dataclass
class Runner:
    scratch: Path
    out: Path
    facts: dict[str, Any]
    deadline: float  # On the clock of `time.monotonic`.
    limit: float | None = None
    jobs: int = 1

    def run(self, cases: list[Case]) -> list[dict[str, Any]]:
        (self.out / "logs").mkdir(parents=True, exist_ok=True)
        results = {
            case.name: {"name": case.name, "summary": case.summary, "status": "not run"} for case in cases
        }
        waiting = sorted(cases, key=lambda case: case.alone)
        running: list[_Running] = []

        def finish(job: _Running, otherwise: str) -> None:
            running.remove(job)
            results[job.case.name] |= self._end(job, otherwise)
            report.write(self.out, self.facts, list(results.values()))
            print(report.line(results[job.case.name]), flush=True)

        report.write(self.out, self.facts, list(results.values()))
        try:
            while running or (waiting and time.monotonic() < self.deadline):
                if waiting and time.monotonic() < self.deadline and self._has_room(waiting[0], running):
                    running.append(self._start(waiting.pop(0)))
                for job in list(running):
                    if not job.process.is_alive():
                        finish(job, "failed")
                    elif time.monotonic() > job.deadline:
                        finish(job, "timed out")
                time.sleep(0.02)
        except KeyboardInterrupt:
            for job in list(running):
                finish(job, "interrupted")
        return list(results.values())

    def _has_room(self, case: Case, running: list[_Running]) -> bool:
        return len(running) < (1 if case.alone else self.jobs)

    def _log(self, case: Case) -> Path:
        return self.out / "logs" / f"{case.name}.log"

    def _start(self, case: Case) -> _Running:
        folder, now = self.scratch / case.name, time.monotonic()
        folder.mkdir()
        self._log(case).write_text("")
        process = processes.start(lambda: self._perform(case, folder), self._log(case))
        return _Running(case, process, now, min(self.deadline, now + (self.limit or case.seconds)))

    def _perform(self, case: Case, folder: Path) -> None:
        os.setsid()  # Ctrl-C is the runner's to handle.
        os.chdir(folder)
        # mixtune keeps its locks on GPUs there, and would else have the cases take turns.
        os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
        bench = Bench(folder, self.facts)
        try:
            case.function(bench)
            bench.conclude()
        except Skipped as reason:
            bench.record(status="skipped", reason=str(reason))
        except processes.Failed as error:
            bench.record(status="failed", reason=str(error))
        except Exception as error:
            traceback.print_exc()
            bench.record(status="failed", reason=repr(error))

    def _end(self, job: _Running, otherwise: str) -> dict[str, Any]:
        """What the case had recorded by the time that it ended."""
        status = job.process.exitcode
        processes.kill(job.process)
        folder = self.scratch / job.case.name
        file = folder / Bench.RESULT
        result = json.loads(file.read_bytes()) if file.exists() else {}
        shutil.rmtree(folder, ignore_errors=True)
        log = self._log(job.case).read_text(errors="replace")
        if "status" not in result:
            result["status"] = otherwise
            result["reason"] = "it was stopped" if status is None else f"it ended with status {status}"
        result |= report.read_log(log, with_end=result["status"] not in ("passed", "skipped"))
        return result | {"seconds": round(time.monotonic() - job.started, 1)}
