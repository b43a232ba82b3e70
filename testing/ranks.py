"""Rank processes for tests: forked, which saves importing torch, and open to planted faults.

A test arms a rank by writing a file that is named after its pid. The rank looks for that file
whenever it comes to a layer or an op, and there does what the file says.
"""

import contextlib
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

LAST_WORDS = "CUDA error: an illegal memory access was encountered"
FAULTS = ("kill", "freeze", "raise", "hang", "abort")


def arm(folder, pid, fault, at="layer"):
    """`at` is `layer`, or an op in lower case, such as `connect` or `transfer`.

    Beside FAULTS: `hold` waits there until disarmed, `slow:SECONDS` waits there each time, and
    `fail-link` and `corrupt` (at `transfer` and `scatter`) harm only the hand-off.
    """
    draft = Path(folder, f"fault-{pid}.new")
    draft.write_text(f"{fault} {at}")
    Path(folder, f"fault-{pid}.hit").unlink(missing_ok=True)
    draft.rename(draft.with_suffix(""))


def disarm(folder, pid):
    Path(folder, f"fault-{pid}").unlink(missing_ok=True)


def was_hit(folder, pid):
    return Path(folder, f"fault-{pid}.hit").exists()


def fork_ranks(folder, then=None):
    """Run in a node process before it starts."""
    from workers.node.processes import ranks

    ranks.spawn = lambda channel, stderr: _fork(folder, channel, stderr)
    if then:
        then()


def _fork(folder, channel, stderr):
    from pdcore.processes import child_environment, die_with_parent

    environment = child_environment()
    if pid := os.fork():
        return pid
    try:
        signal.set_wakeup_fd(-1)
        os.dup2(stderr, 1)
        os.dup2(stderr, 2)
        os.closerange(3, channel)
        os.closerange(channel + 1, 4096)
        os.environ.update(environment)
        die_with_parent()
        _plant(Path(folder, f"fault-{os.getpid()}"))
        from workers.rank.main import main

        main(channel)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _plant(order):
    from workers.messages import Disconnect, LinkFailed, Transfer
    from workers.rank.executor import Executor
    from workers.rank.models.model import Layer
    from workers.rank.transfer.link import RankLink

    forward, execute = Layer.forward, Executor.execute

    def due(place):
        try:
            fault, at = order.read_text().split()
        except FileNotFoundError:
            return None
        if at == place:
            order.with_suffix(".hit").touch()
            _commit(fault, order)
            return fault
        return None

    def planted_forward(*arguments, **options):
        due("layer")
        return forward(*arguments, **options)

    def planted_execute(executor, op):
        fault = due(type(op).__name__.lower())
        if fault == "fail-link":
            executor._report(LinkFailed(op.link, "the planted link fault"))
            return execute(executor, Disconnect(op.link))
        if fault == "corrupt":  # the KV is dropped on its way into the pages
            return None
        return execute(executor, op)

    def planted_preview(link, op):
        """A receive that is posted ahead of its turn would get past a fault at `transfer`."""
        with contextlib.suppress(FileNotFoundError):
            if isinstance(op, Transfer) and order.read_text().endswith(" transfer"):
                return
        preview(link, op)

    preview, RankLink._preview = RankLink._preview, planted_preview
    Layer.forward, Executor.execute = planted_forward, planted_execute


def _commit(fault, order):
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "freeze":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "raise":
        raise RuntimeError("the planted exception")
    elif fault == "abort":
        threading.Thread(target=_abort).start()
    if fault in ("hang", "abort"):
        threading.Event().wait()
    while fault == "hold" and order.exists():
        time.sleep(0.01)
    if fault.startswith("slow:"):
        time.sleep(float(fault.removeprefix("slow:")))


def _abort():
    """As NCCL's watchdog thread does when it meets a CUDA error."""
    print("terminate called after throwing an instance of 'c10::DistBackendError'", file=sys.stderr)
    print(f"  what():  {LAST_WORDS}", file=sys.stderr)
    for number in range(80):
        print(
            f"frame #{number}: c10d::ProcessGroupNCCL::Watchdog::run() + 0x{number:x}",
            file=sys.stderr,
        )
    sys.stderr.flush()
    os.abort()
