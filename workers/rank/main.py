"""The rank process. One thread sends heartbeats, one reads orders, and the main one runs them."""

import faulthandler
import os
import signal
import threading
import traceback
from queue import SimpleQueue

from pdcore.errors import FatalError, describe
from pdcore.processes import settle_heap
from workers.messages import Allocate, Failed, Order, Plan, Ready, Setup, StorePut
from workers.rank.distributed.mailboxes import Mailboxes
from workers.rank.node import CollectiveError, NodeConnection, RankProgress, start_thread

_STDERR = 2


def main(fd: int) -> None:
    """Serve the node at the other end of a socket. Never returns."""
    # Ctrl-C and a pod's SIGTERM reach every process, but a rank must work until its node drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The node keeps only the end of stderr, and all threads' stacks would crowd out the cause.
    faulthandler.enable(_STDERR, all_threads=False)
    node, progress, mailboxes = NodeConnection(fd), RankProgress(), Mailboxes()
    orders: SimpleQueue[Order] = SimpleQueue()  # the leader bounds the plans in flight
    start_thread("beat", lambda: node.beat(progress))
    start_thread("orders", lambda: _read(node, orders, mailboxes))
    try:
        _serve(node, orders, mailboxes, progress)
    except Exception as error:
        consequence = isinstance(error, CollectiveError)
        line = str(error) if isinstance(error, FatalError | CollectiveError) else describe(error)
        node.report(Failed(progress.phase, line, traceback.format_exc(), consequence))
        # The rank stays alive with its groups open, so that no other rank fails and is blamed.
        threading.Event().wait()


def _read(node: NodeConnection, orders: SimpleQueue[Order], mailboxes: Mailboxes) -> None:
    for order in node.orders():
        if isinstance(order, StorePut):
            mailboxes.deliver(order)
            continue
        if isinstance(order, Plan):
            mailboxes.preview(order.ops)
        orders.put(order)


def _load_kernels_eagerly() -> None:
    """Make CUDA load every kernel at start-up. It reads this once, so call it before torch.

    By default a kernel's first launch waits for the GPU to be idle, and so for any transfer that
    waits for its peer. A poll of that transfer then blocks while holding the GIL, which stops
    heartbeats and aborts alike. Container images often ask for that default, so it is overridden.
    """
    os.environ["CUDA_MODULE_LOADING"] = "EAGER"


def _serve(
    node: NodeConnection, orders: SimpleQueue[Order], mailboxes: Mailboxes, progress: RankProgress
) -> None:
    setup = orders.get()
    assert isinstance(setup, Setup), setup
    if setup.max_links:
        _load_kernels_eagerly()
    # Importing torch takes seconds, so heartbeats start first.
    from workers.rank.executor import Executor

    executor = Executor(setup, node.report, mailboxes, progress)
    node.report(executor.measure())
    while True:
        for done in executor.finished(interrupted=lambda: not orders.empty()):
            node.report(done)
        if orders.empty():
            progress.phase = "idle"
        match orders.get():
            case Allocate(pages, states):
                executor.allocate(pages, states)
                settle_heap()
                node.report(Ready())
            case Plan() as plan:
                executor.launch(plan)
            case order:
                raise RuntimeError(f"unexpected {type(order).__name__}")
