"""Child processes of a loader, and the workers in them. A child's death is noticed at once, by its pipe."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import pickle
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any

import torch

from flash_data.loading.plan.steps import Job, MeasureJob
from flash_data.loading.run import executors
from flash_data.loading.run.executors import Finish, InProcess, Pending, Threads, become_worker, join_all
from flash_data.loading.run.transport import FIT_IN_THE_PIPE, Channel
from flash_data.loading.run.work import BatchMaker, BatchResult
from flash_data.sources.derived.mapped import users_objects
from flash_data.support import buffers, host
from flash_data.support.contacts import Contacts

Serve = Callable[[Sequence[Connection]], None]
_ORPHAN_CHECK_SECONDS = 1.0
_IS_AS_FORKED = "is as forked"


class Child:
    """A process that runs `serve(connections)`, with a channel to it for each connection.

    Args:
        runs_user_code: Otherwise it gives up the pipes and sockets that it inherits. As long as it held
            them, a command to which the user writes would not see the end of its input.
    """

    def __init__(self, role: str, connections: int, serve: Serve, *, runs_user_code: bool) -> None:
        inherited = {} if runs_user_code else host.pipes_and_sockets()
        pipes = [host.CONTEXT.Pipe() for _ in range(connections)]
        theirs = [pipe[1] for pipe in pipes]
        self._role = role
        self._process = host.CONTEXT.Process(
            target=_as_child,
            args=(os.getpid(), serve, theirs, inherited),
            name=f"flash_data {role}",
            daemon=True,
        )
        with host.starting('executor="thread"'):
            self._process.start()
        for connection in theirs:
            connection.close()
        self.channels = [Channel(pipe[0]) for pipe in pipes]

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def end(self, deadline: float = 0) -> None:
        """Kill it, unless it ends by then."""
        self._process.join(max(0, deadline - time.monotonic()))
        self._process.kill()
        self._process.join()

    def close(self) -> None:
        for channel in self.channels:
            channel.close()
        self._process.close()

    def death(self) -> RuntimeError:
        self._process.join(1)
        code = self._process.exitcode
        how = f"ended with exit code {code}"
        if code is not None and code < 0:
            how = f"was killed by {signal.Signals(-code).name}"
        advice = "The host may be out of memory: lower num_workers or batch_size."
        if code != -9:
            advice = "Run with num_workers=0 to see the fault in the main process."
        if code == -signal.SIGTERM:
            advice += ' GNU OpenMP, as in parallel numba code, ends forks so: then pass executor="thread".'
        return RuntimeError(f"A loader {self._role} (process {self._process.pid}) {how}. {advice}")


def _as_child(
    parent: int, serve: Serve, connections: Sequence[Connection], inherited: dict[int, int]
) -> None:
    host.let_go_of(inherited)
    for name in ("SIGINT", "SIGUSR1", "SIGUSR2"):  # Ctrl-C and SLURM's warnings are the parent's to handle
        signal.signal(getattr(signal, name, signal.SIGINT), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    host.end_with_parent(parent, _ORPHAN_CHECK_SECONDS)
    torch.set_num_threads(1)
    serve(connections)


def portable(error: Exception, role: str) -> Exception:
    """The error with its traceback as a note, or a RuntimeError where it does not survive pickling."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In a loader {role}:\n{trace}")
    return error


class Processes:
    """`count` workers, of which up to `threads` share a process.

    Args:
        finish: Readies a batch for its copy to a device.
        watches: They are to note whether users' code changes their copies of its objects.
        has_light_jobs: Those are indices, or records without their large bytes.
    """

    def __init__(
        self,
        maker: BatchMaker,
        count: int,
        threads: int,
        finish: Finish | None,
        *,
        watches: bool,
        has_light_jobs: bool,
    ) -> None:
        self._children: list[Child] = []
        serve = functools.partial(_serve_workers, maker, watches)
        runs_user_code = maker.seeding == "own" or bool(users_objects(maker.reader))
        processes = -(-count // threads)
        try:
            for number in range(processes):
                workers = len(range(number, count, processes))
                self._children.append(Child("worker", workers, serve, runs_user_code=runs_user_code))
        except BaseException:
            for child in self._children:
                child.end()
                child.close()
            raise
        # After every fork, so that none copies a running thread's locks.
        self._workers = [
            _Worker(child, child.channels[number], finish, has_light_jobs)
            for number in range(threads)
            for child in self._children
            if number < len(child.channels)
        ]
        # Each kind of job has its own turns, or one worker might get all of the dearer kind.
        self._turns = itertools.cycle(self._workers), itertools.cycle(self._workers)
        self._answers: list[Future[Any]] = []

    def submit(self, maker: BatchMaker, job: Job) -> Future[BatchResult]:
        return next(self._turns[isinstance(job, MeasureJob)]).submit((maker.epoch, job))

    def abandon(self, pending: Pending) -> None:
        """A job that was sent must still be received, or the next job would get its result."""

    def begin_check(self) -> None:
        """Ask whether they are still as they were forked, once they have done the jobs that they have."""
        self._answers = self._answers or [worker.submit(_IS_AS_FORKED) for worker in self._workers]

    def are_as_forked(self) -> bool:
        """A worker that has died is not, nor one that is stuck, or in which users' code has kept anything."""
        self.begin_check()
        answers, self._answers = self._answers, []
        deadline = time.monotonic() + executors.JOIN_SECONDS
        try:
            for answer in answers:
                if answer.exception(max(0, deadline - time.monotonic())) or not answer.result():
                    return False
        except TimeoutError:
            return False
        return all(child.is_alive() for child in self._children)

    def close(self, at_once: bool = False) -> None:
        for worker in self._workers:
            worker.ask_to_stop()
        deadline = time.monotonic() + (0 if at_once else executors.JOIN_SECONDS)
        for child in self._children:
            child.end(deadline)
        join_all(pool for worker in self._workers for pool in worker.pools)
        for child in self._children:
            child.close()


class _Worker:
    """Waking a thread is dear, so one sends or receives only what could keep the caller waiting."""

    def __init__(self, child: Child, channel: Channel, finish: Finish | None, has_light_jobs: bool) -> None:
        self._child, self._channel, self._finish = child, channel, finish
        self._sent_at_once = FIT_IN_THE_PIPE if has_light_jobs else 0
        self._sender = Threads(1, "send")
        self._receiver = Threads(1, "receive") if finish or not FIT_IN_THE_PIPE else None
        self.pools = list(filter(None, (self._sender, self._receiver)))
        self._sending: Future[None] | None = None
        self._owed: deque[tuple[_Reply, object, Future[None] | None]] = deque()
        self._submitted = self._received = 0

    def submit(self, request: object) -> Future[Any]:
        self._submitted += 1
        sent = None
        if self._submitted - self._received > self._sent_at_once or (
            self._sending and not self._sending.done()
        ):
            sent = self._sending = self._sender.submit(self._channel.send, request)
        else:
            with contextlib.suppress(ConnectionError):  # receiving reports the death
                self._channel.send(request, has_tensors=False)
        if self._receiver is not None:
            return self._receiver.submit(self._receive, request, sent)
        self._owed.append((reply := _Reply(self), request, sent))
        return reply

    def receive_next(self, timeout: float) -> None:
        """On the calling thread."""
        reply, request, sent = self._owed[0]
        has_failed = sent is not None and sent.exception(timeout) is not None
        if not has_failed and not self._channel.wait(timeout):
            raise TimeoutError
        self._owed.popleft()
        try:
            reply.set_result(self._receive(request, sent))
        except Exception as error:
            reply.set_exception(error)

    def ask_to_stop(self) -> None:
        self._owed.clear()
        self._sender.submit(self._channel.send, None)

    def _receive(self, request: object, sent: Future[None] | None) -> Any:
        """The request is held until then, since its records may lie in memory that would be used again."""
        try:
            if sent is not None:
                sent.result()
            unpickle = self._channel.receive()
        except (EOFError, ConnectionError):
            raise self._child.death() from None
        finally:
            self._received += 1
        result = unpickle()
        if isinstance(result, BaseException):
            raise result
        return self._finish(result) if self._finish and isinstance(result, BatchResult) else result


class _Reply(Future[Any]):
    """It is received when `exception` is called, after those before it."""

    def __init__(self, worker: _Worker) -> None:
        super().__init__()
        self._worker = worker

    def exception(self, timeout: float | None = None) -> BaseException | None:
        while not self.done():
            self._worker.receive_next(math.inf if timeout is None else timeout)
        return super().exception()


Executor = InProcess | Processes


def _serve_workers(maker: BatchMaker, watches: bool, connections: Sequence[Connection]) -> None:
    """Users' code has a process's main thread to itself, where it may set an alarm, say."""
    if watches:
        Contacts()
    first, *others = connections
    threads = [threading.Thread(target=_serve_jobs, args=(maker, False, each)) for each in others]
    for thread in threads:
        thread.start()
    _serve_jobs(maker, watches, first)
    for thread in threads:
        thread.join()
    maker.reader.close()


def _serve_jobs(forked: BatchMaker, watches: bool, connection: Connection) -> None:
    def objects() -> bytes | None:
        state = forked.users_state() if watches else None
        return state and state.objects

    become_worker()
    channel = Channel(connection)
    buffers.make_batches_in(channel.empty)
    maker, at_first = forked, objects()
    with contextlib.suppress(EOFError, ConnectionError), contextlib.closing(channel):
        while True:
            unpickle = channel.receive()
            try:
                request = unpickle()
                if request is None:
                    break
                if request == _IS_AS_FORKED:
                    maker = maker if maker is forked else forked.for_epoch(maker.epoch)  # a fresh Task
                    channel.send(not watches or (at_first is not None and objects() == at_first))
                    continue
                epoch, job = request
                maker = maker if maker.epoch == epoch else forked.for_epoch(epoch)
                channel.send(maker.make(job))
            except Exception as error:
                channel.send(portable(error, "worker"))
