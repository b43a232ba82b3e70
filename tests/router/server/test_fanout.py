"""Large samples are sent in waves."""

from router.server import fanout
from testing.waiting import until
from tests.router.puppets import hold


def make_the_long_pause_endless():
    fanout.FIRST_PAUSE_S = 3600


async def test_only_the_first_wave_has_the_long_pause(stage):
    _, decode = await stage.start(prepare=make_the_long_pause_endless)
    decode.script = hold
    call = stage.ask(prompt="x" * fanout.BYTES_AT_ONCE, n=4)

    first = await stage.next_leg("decode")
    assert await stage.metric("worker_bookings", role="decode") <= 1
    first.finish("a")
    await until(lambda: len(decode.legs) == 4)
    for leg in decode.legs[1:]:
        leg.finish("a")

    assert (await call).text == "aaaa"
