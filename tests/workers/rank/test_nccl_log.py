"""A link's transport is read from NCCL's log. The lines have the forms that NCCL 2.2x prints."""

import os
import subprocess
import sys

import pytest

from workers.rank.cuda import nccl_log

NVLINK = "Channel 00/1 : 0[0] -> 1[1] via P2P/CUMEM/read"
SOCKET = "Channel 01/1 : 0[0] -> 1[0] [send] via NET/Socket/0/Shared"


@pytest.fixture
def environment(monkeypatch):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    monkeypatch.setattr(os, "environ", clean)
    return clean


@pytest.mark.parametrize(
    ("lines", "transport"),
    [
        ([NVLINK], "p2p"),
        (["Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"], "shm"),
        (["Channel 00/1 : 0[0] -> 1[0] [receive] via NET/IBext_v8/4/GDRDMA/Shared"], "rdma"),
        (["Channel 00/1 : 0[0] -> 1[0] [send] via NET/AWS Libfabric/0/GDRDMA"], "plugin"),
        ([NVLINK, SOCKET, NVLINK], "tcp"),
        (["NET/Socket : Using [0]eth0:10.0.0.2<0>", "Using network Socket"], ""),
    ],
)
def test_a_link_gets_the_slowest_transport_of_its_own_connections(environment, lines, transport):
    nccl_log.capture()
    with open(environment["NCCL_DEBUG_FILE"], "w", buffering=1) as log:  # as NCCL opens it
        log.write(f"host:7:8 [0] NCCL INFO {SOCKET}\n" * 1000)
        start = nccl_log.forget()
        log.writelines(f"host:7:8 [0] NCCL INFO {line}\n" for line in lines)

        assert nccl_log.transport_since(start) == transport
        assert os.fstat(log.fileno()).st_blocks * 512 < start / 4


@pytest.mark.parametrize("asked", [{"NCCL_DEBUG": "WARN"}, {"NCCL_DEBUG_FILE": "nccl.log"}])
def test_an_operator_who_asks_for_nccls_log_keeps_it(environment, asked):
    environment.update(asked)
    before = dict(environment)

    nccl_log.capture()

    assert environment == before


def test_a_child_process_gets_a_log_of_its_own(environment):
    nccl_log.capture()
    program = f"""
import os
from workers.rank.cuda import nccl_log
nccl_log.capture()
with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
    log.write("NCCL INFO {NVLINK}")
print(nccl_log.transport_since(0))
"""
    start = nccl_log.forget()

    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)

    assert (printed, nccl_log.transport_since(start)) == ("p2p\n", "")
