"""A `ProcessGroupNCCL` on Gloo's wires that has NCCL's bad habits.

It ignores tags. All of a process's operations are kernels that run one at a time, in the order of
their launch. A kernel whose peer has gone spins until it is aborted, and an aborted receive
completes, with garbage. An abort frees memory, so it waits for every other kernel to end. A
broken rule of NCCL's or torch's ends the process.

A test can plant these faults:

- `sockets`: a peer's end is an error, as it is over TCP. The kernel still spins.
- `garble`: a send arrives with one word changed.
- `stuck-poll`: `is_completed()` blocks until its group is aborted.
- `stuck-abort`: `abort()` never returns.
"""

import contextlib
import os
import threading
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.workers.rank import fake_cuda
from workers.rank.distributed.gloo import gloo_group

_COMM_ERROR = 2
_FOR_EVER = timedelta(hours=1)


def _rule(holds, words):
    if not holds:
        os.write(2, f"fake NCCL: {words}\n".encode())
        os._exit(70)


def _fault(name):
    """A test plants one by making a file in the folder that `FAKE_NCCL_FAULTS` names."""
    return (folder := os.environ.get("FAKE_NCCL_FAULTS")) and Path(folder, name).exists()


def _run_kernels():
    with torch.inference_mode():
        while True:
            fake_cuda.kernels.get().run()
            fake_cuda.kernels.task_done()


class Work:
    def __init__(self, group, action, received=None):
        _rule(threading.current_thread() is threading.main_thread(), "launched from a side thread")
        _rule(not group.aborted.is_set(), "launched on an aborted group")
        self._group, self._action, self._received = group, action, received
        self._done, self._result = threading.Event(), torch.futures.Future()
        self._peer_gone = False
        fake_cuda.kernels.put(self)

    def run(self):
        with contextlib.suppress(RuntimeError):
            if not self._group.aborted.is_set():
                self._action().wait(_FOR_EVER)
                self._done.set()
                return
        self._peer_gone = not self._group.aborted.is_set()
        self._group.aborted.wait()
        if self._received is not None:
            self._received.random_()
        self._done.set()

    def is_completed(self):
        _rule(not fake_cuda.context_lock.locked(), "a poll held the GIL and waited for a launch")
        if _fault("stuck-poll"):
            self._group.aborted.wait()
        if self._peer_gone and _fault("sockets") and not self._result.done():
            self._result.set_result(_COMM_ERROR)
        return self._done.is_set() or self._result.done()

    def get_future_result(self):
        """With no watchdog, only a poll completes it, and only with an error."""
        return self._result

    def wait(self):
        _rule(self._group.watched or self.is_completed(), "a wait on a pair that nothing can end")
        if self._result.done():
            self._group.abort()
            raise dist.DistBackendError("NCCL error: remote process exited")
        return self._done.wait()


class Group:
    kernel_thread = None

    class Options:
        def __init__(self, is_high_priority_stream=False):
            self.config = SimpleNamespace(blocking=None, max_ctas=None)

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size, self._options = store, rank, size, options
        self._wires, self.aborted, self._has_sent = None, threading.Event(), False
        self.watched = os.environ.get("TORCH_NCCL_BLOCKING_WAIT") != "1"
        _rule(self.watched != store.group.startswith("pair"), "only pairs go without a watchdog")
        if Group.kernel_thread is None:
            Group.kernel_thread = threading.Thread(target=_run_kernels, daemon=True)
            Group.kernel_thread.start()

    @staticmethod
    def get_runtime_nccl_version():
        return 0, 0, 1

    def eager_connect_single_device(self, device):
        patience = timedelta(seconds=int(os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"]))
        timeout = _FOR_EVER if self._options.config.blocking else patience
        self._wires = gloo_group(self._store, self._rank, self._size, timeout, "127.0.0.1")

    def send(self, tensors, peer, tag):
        [tensor] = tensors
        _rule(tensor.is_contiguous(), "a tensor that is not dense")
        if not self._has_sent and (path := os.environ.get("NCCL_DEBUG_FILE")):
            with open(path, "a") as log:
                print("h:1:1 [0] NCCL INFO Channel 00/1 : 0[0] -> 1[0] via NET/Socket/0", file=log)
        self._has_sent = True

        def action():
            sent = tensor
            if not self.watched and _fault("garble"):  # as when the sender aborts half-way
                sent = tensor.clone()
                sent[len(sent) // 2] += 1
            return self._wires.send([sent], peer, 0)

        return Work(self, action)

    def recv(self, tensors, peer, tag):
        return Work(self, lambda: self._wires.recv(tensors, peer, 0), tensors[0])

    @fake_cuda.launch
    def allreduce(self, tensors, options):
        _rule(not options.asyncOp, "an all-reduce off the compute stream")
        Work(self, lambda: self._wires.allreduce(tensors)).wait()

    def allgather(self, outputs, tensors):
        return Work(self, lambda: self._wires.allgather(outputs, tensors))

    def abort(self):
        _rule(self._options.config.blocking == 0, "the abort of a blocking communicator")
        if _fault("stuck-abort"):
            threading.Event().wait()
        self.aborted.set()
        with contextlib.suppress(RuntimeError):  # a wait that times out closes Gloo's sockets
            if self._wires:
                self._wires.recv([torch.empty(1)], 1 - self._rank, 1).wait(timedelta(seconds=0.001))
        fake_cuda.kernels.join()


def install(patch, triton=False):
    """A fake GPU with this for its NCCL."""
    fake_cuda.install(patch, triton)
    patch.setattr(dist, "ProcessGroupNCCL", Group, raising=False)


def prepare(rank=None):
    """For a rank's process, or for the node's from which ranks are forked."""
    patch = pytest.MonkeyPatch()
    install(patch)
    if seconds := os.environ.get("FAKE_NCCL_LAST_RESORT"):
        patch.setattr("workers.rank.cuda.nccl.LAST_RESORT_S", float(seconds))
