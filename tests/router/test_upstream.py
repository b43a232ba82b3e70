from pdcore.addresses import Endpoint
from router.upstream import Connection, Origin


def test_no_connection_is_used_at_the_age_when_engines_close_it():
    origin = Origin(Endpoint("engine", 80))
    for since in (80, 94, 96, 98, 99):
        connection = Connection(origin)
        connection.since, origin.idle[connection] = since, None
    taken = iter(lambda: origin.take_idle(now=100), None)
    assert [connection.since for connection in taken] == [99, 98, 80]
