"""Reads a request's phases from where the router gives them."""

from collections import Counter

from testing.waiting import until


def server_timing(headers):
    """In seconds."""
    pairs = (part.split(";dur=") for part in headers["Server-Timing"].split(", "))
    return {name: float(milliseconds) / 1000 for name, milliseconds in pairs}


async def record_of(router, request_id, **options):
    async def kept():
        reply = await router.get(f"/requests/{request_id}", **options)
        return reply.status_code == 200 and reply.json()

    return await until(kept, f"a record of {request_id}")


def spent(record):
    seconds = Counter()
    for phase in record["phases"]:
        seconds[phase["name"]] += phase["seconds"]
    return seconds
