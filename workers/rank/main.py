"""The rank process: one thread beats, one reads orders, and the main one executes them."""

import faulthandler
import signal
import threading
import traceback
from queue import SimpleQueue

from pdcore.errors import FatalError, describe
from pdcore.processes import settle_heap
from workers.messages import Allocate, Disconnect, Failed, Order, Plan, Ready, Setup, StorePut
from workers.rank.distributed.mailboxes import Mailboxes
from workers.rank.node import CollectiveError, Node, Progress, start_thread

_STDERR = 2


def main(fd: int) -> None:
    """Serve the node at the other end of a socket. Never returns."""
    # A Ctrl-C or a pod's SIGTERM reaches every process, but the node drains before it ends us.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # All threads' stacks would push a crash's own message out of the tail that the node keeps.
    faulthandler.enable(_STDERR, all_threads=False)
    node, progress, mailboxes = Node(fd), Progress(), Mailboxes()
    orders: SimpleQueue[Order] = SimpleQueue()  # the leader bounds the plans in flight
    start_thread("beat", lambda: node.beat(progress))
    start_thread("orders", lambda: _read(node, orders, mailboxes))
    try:
        _serve(node, orders, mailboxes, progress)
    except Exception as error:
        consequence = isinstance(error, CollectiveError)
        line = str(error) if isinstance(error, FatalError | CollectiveError) else describe(error)
        node.report(Failed(progress.phase, line, traceback.format_exc(), consequence))
        # Staying in here keeps the groups open, so that the other ranks raise nothing of their own.
        threading.Event().wait()


def _read(node: Node, orders: SimpleQueue[Order], mailboxes: Mailboxes) -> None:
    for order in node.orders():
        if isinstance(order, StorePut):
            mailboxes.deliver(order)
            continue
        for op in order.ops if isinstance(order, Plan) else ():
            if isinstance(op, Disconnect):  # ahead of its turn, which the link may be holding up
                mailboxes.close(op.link)
        orders.put(order)


def _serve(
    node: Node, orders: SimpleQueue[Order], mailboxes: Mailboxes, progress: Progress
) -> None:
    from workers.rank.executor import Executor  # torch takes seconds, in which we already beat

    setup = orders.get()
    assert isinstance(setup, Setup), setup
    executor = Executor(setup, node.report, mailboxes, progress)
    node.report(executor.measure())
    while True:
        progress.phase = "idle"
        match orders.get():
            case Allocate(pages):
                executor.allocate(pages)
                settle_heap()
                node.report(Ready())
            case Plan() as plan:
                node.report(executor.run(plan))
            case order:
                raise RuntimeError(f"unexpected {type(order).__name__}")
