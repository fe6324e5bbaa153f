"""Runs jobs in worker processes: they compile all at once, and are then timed one at a time.

A job stays in the worker that prepared it, so nothing is traced twice. A job that crashes, hangs or
breaks its CUDA context costs that worker, and no other job.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from tqdm import tqdm

Result = dict[str, Any]
_SPAWN = multiprocessing.get_context("spawn")
_STARTING = threading.Lock()
# A log gets a line now and then, and a terminal a moving bar.
_BAR: dict[str, Any] = {"mininterval": 0.1 if sys.stderr.isatty() else 20, "maxinterval": 60}


@dataclass
class Job:
    """A subclass has a method for each phase, which returns what it found."""

    name: str
    label: str
    """The backend, or the variant of the fuser."""
    environment: dict[str, str]
    result: Result = field(default_factory=dict, init=False)

    def load(self) -> Result:
        """Imports what the job needs, before any clock starts."""
        return {}

    def prepare(self) -> Result:
        """Runs beside other jobs."""
        return {}


def _take_turns_autotuning(lock: Any) -> None:
    """Inductor chooses among kernels by timing them, which other workers' tuning would spoil."""
    from torch._inductor.runtime.benchmarking import benchmarker

    benchmark = benchmarker.benchmark_gpu

    def locked(*args: Any, **kwargs: Any) -> Any:
        held = lock.acquire(timeout=30)  # a worker may have died holding it
        try:
            return benchmark(*args, **kwargs)
        finally:
            if held:
                lock.release()

    benchmarker.benchmark_gpu = locked


def _serve(pipe: Any, lock: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    if torch.cuda.is_available():
        _take_turns_autotuning(lock)
    jobs: dict[tuple[str, str], Job] = {}
    while request := pipe.recv():
        job, phase = request
        try:
            result = getattr(jobs.setdefault((job.name, job.label), job), phase)()
        except Exception:
            result = {"failure": traceback.format_exc()}
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except Exception:
            pipe.send(({"failure": traceback.format_exc(), **result}, False))
        else:
            pipe.send((result, True))


class _Worker:
    def __init__(self, environment: dict[str, str], lock: Any, timeout: float) -> None:
        self.environment, self._lock, self._timeout = environment, lock, timeout
        self.jobs: list[Job] = []
        self._process: Any = None
        self._prepared: list[int] = []

    def run(self, job: Job, phase: str) -> None:
        if phase not in ("load", "prepare"):
            self.restore(job)
        if "failure" not in job.result:
            job.result.update(self._ask(job, phase))

    def restore(self, job: Job) -> None:
        """Prepares the job again if the process that had it was lost."""
        if "failure" not in job.result and id(job) not in self._prepared:
            job.result = {**self._ask(job, "prepare"), **job.result}

    def _start(self) -> None:
        # The variables must be there from the start, as PyTorch reads some when it is imported.
        with _STARTING, mock.patch.dict(os.environ, self.environment):
            self._pipe, far_end = _SPAWN.Pipe()
            self._process = _SPAWN.Process(target=_serve, args=(far_end, self._lock))
            self._process.start()
            far_end.close()

    def _ask(self, job: Job, phase: str) -> Result:
        if self._process is None:
            self._start()
        result, is_healthy = {"failure": f"no answer in {self._timeout:.0f} s"}, False
        try:
            self._pipe.send((job, phase))
            if self._pipe.poll(self._timeout):
                result, is_healthy = self._pipe.recv()
        except (EOFError, OSError):
            result = {"failure": "the worker process died"}
        if phase == "prepare":
            self._prepared.append(id(job))
        if not is_healthy:
            self.stop()
        return result

    def stop(self) -> None:
        process, self._process, self._prepared = self._process, None, []
        if process is not None:
            with contextlib.suppress(OSError):
                self._pipe.send(None)
            process.join(3)
            process.kill()
            process.join()


def _assign(jobs: Sequence[Job], count: int, timeout: float) -> list[tuple[_Worker, deque[Job]]]:
    """Plans are cached in a process, so jobs with different variables never share one."""
    queues: dict[str, deque[Job]] = {}
    for job in jobs:
        queues.setdefault(repr(job.environment), deque()).append(job)
    lock = _SPAWN.Lock()
    return [
        (_Worker(queue[0].environment, lock, timeout), queue)
        for queue in queues.values()
        for _ in range(max(1, min(len(queue), count * len(queue) // len(jobs))))
    ]


def run_jobs(
    jobs: Sequence[Job],
    phases: Sequence[str],
    workers: int,
    timeout: float,
    on_result: Callable[[], None],
) -> None:
    """Prepares `workers` jobs at a time, then runs each phase of each job alone, into `result`."""
    crew = _assign(jobs, workers, timeout)
    slots, stopping = threading.Semaphore(workers), threading.Event()

    def prepare(worker: _Worker, queue: deque[Job]) -> None:
        with slots:
            with contextlib.suppress(IndexError):  # other workers take from the queue too
                while not stopping.is_set():
                    worker.jobs.append(job := queue.popleft())
                    worker.run(job, "prepare")
                    bar.update()
            for job in worker.jobs:
                if not stopping.is_set():
                    worker.restore(job)

    threads = ThreadPoolExecutor(max(1, len(crew)))
    try:
        list(threads.map(lambda pair: pair[0].run(pair[1][0], "load"), crew))
        with tqdm(total=len(jobs), desc="prepare", **_BAR) as bar:
            list(threads.map(lambda pair: prepare(*pair), crew))
        on_result()
        owners = {id(job): worker for worker, _ in crew for job in worker.jobs}
        for phase in phases:
            for job in (bar := tqdm(jobs, desc=phase, **_BAR)):
                bar.set_postfix_str(f"{job.name} {job.label}", refresh=False)
                if "failure" not in job.result:
                    owners[id(job)].run(job, phase)
                    on_result()
    finally:
        stopping.set()
        list(ThreadPoolExecutor(16).map(lambda pair: pair[0].stop(), crew))
        threads.shutdown()


def run_in_groups(
    jobs: Sequence[Job],
    phases: Sequence[str],
    workers: int,
    timeout: float,
    on_result: Callable[[], None],
) -> None:
    """As `run_jobs`, for jobs whose models would not all fit in the GPU's memory at once."""
    for first in range(0, len(jobs), workers):
        run_jobs(jobs[first : first + workers], phases, workers, timeout, on_result)
