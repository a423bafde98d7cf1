"""Runs a function on real ranks. They fork from a server that has torch loaded, so they start quickly."""

import multiprocessing
import multiprocessing.connection
import os
import socket
import time
import traceback
from datetime import timedelta

import cloudpickle

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"),
        *("pytorch_lightning", "lightning.pytorch", "cloudpickle", "pytest"),
        *("flash_data.lightning.datamodule", "flash_data.loading.loader"),
    ]
)


def run_ranks(fn, world_size, *args, timeout=120):
    """Call `fn(*args)` on each rank, inside a gloo process group, and return the results by rank.

    `fn` may be a closure. A Trainer made with `devices=world_size, strategy="ddp"` joins these ranks.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = cloudpickle.dumps((fn, args, dict(os.environ), os.getcwd()))
    pipes, processes = [], []
    for rank in range(world_size):
        ours, theirs = _context.Pipe(duplex=False)
        processes.append(_context.Process(target=_rank, args=(job, rank, world_size, port, timeout, theirs)))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    deadline = time.monotonic() + timeout
    try:
        results, waiting = {}, list(pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hung for {timeout} s"
            for pipe in ready:
                succeeded, value = cloudpickle.loads(pipe.recv_bytes())
                assert succeeded, f"rank {pipes.index(pipe)} failed:\n{value}"
                results[pipes.index(pipe)] = value
                waiting.remove(pipe)
        return [results[rank] for rank in range(world_size)]
    finally:
        for process, pipe in zip(processes, pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()


def _rank(job, rank, world_size, port, timeout, pipe):
    import torch
    import torch.distributed as dist

    try:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        fn, args, environment, folder = cloudpickle.loads(job)
        os.chdir(folder)
        os.environ.update(environment, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK="0")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
        torch.set_num_threads(1)
        dist.init_process_group("gloo", rank=rank, world_size=world_size, timeout=timedelta(seconds=timeout))
        result = cloudpickle.dumps((True, fn(*args)))
    except BaseException:
        result = cloudpickle.dumps((False, traceback.format_exc()))
    pipe.send_bytes(result)
    time.sleep(timeout)  # keeps the group's store up until every rank is done
