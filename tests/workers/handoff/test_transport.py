"""A link's transport and rate, as a leader works them out from its ranks' reports."""

from workers.handoff.layout import Layout
from workers.handoff.protocol import Hello
from workers.handoff.transport import RECENT_TRANSFERS, LinkMeter
from workers.messages import Connected, Transferred


def hello(backend):
    return Hello("url", "id", "boot", f"link-1 {backend}", Layout(1, 1, 1), 1)


def transfer(meter, *ranks):
    for size, seconds in ranks:
        meter.reported(Transferred(1, 1, size, seconds))
    return meter.finish_transfer("peer")


def test_the_slowest_pair_names_the_link_and_only_gpus_are_warned_of_tcp():
    meter = LinkMeter()
    for transport in ("p2p", "", "rdma", "made up by a peer", "shm"):
        meter.reported(Connected(1, transport))
    assert (meter.transport, meter.warning(hello("nccl-2.28.9"))) == ("rdma", "")

    meter.found("tcp")

    assert "plain TCP" in meter.warning(hello("nccl-2.28.9"))
    assert (meter.transport, meter.warning(hello("gloo"))) == ("tcp", "")


def test_the_rate_is_all_ranks_bytes_over_the_slowest_ranks_time_and_forgets_old_transfers():
    meter = LinkMeter()
    assert transfer(meter) == meter.bytes_per_second == 0
    assert transfer(meter, (600, 1.0), (400, 2.0), (0, 9.0)) == 1000
    transfer(meter, (1000, 10.0))
    assert meter.bytes_per_second == 500

    for _ in range(RECENT_TRANSFERS):
        transfer(meter, (1000, 10.0))

    assert meter.bytes_per_second == 100
