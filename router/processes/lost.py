"""The log lines and the traffic of requests that were lost with their edge, which cannot tell."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence

from router.request.timeline import PHASES
from router.server.open_calls import OpenCall
from router.traffic.describe import safe_text
from router.traffic.recorder import MOST_NOTABLE
from router.traffic.records import Phase, Problem, RequestRecord
from router.traffic.sums import Summary, Sums

log = logging.getLogger(__name__)


def report_lost(calls: Sequence[OpenCall], edge: int, publish: Callable[[bytes], None]) -> None:
    """`publish` gets a summary such as a `Recorder` makes."""
    log.error("%d requests were lost with edge process %d", len(calls), edge)
    message = f"it was lost with edge process {edge}, and so were its phases and token counts"
    problem = Problem(status=500, code="edge_lost", owner="router", message=message)
    now, ended_at = time.monotonic(), time.time()
    records = [_record(call, problem, round(now - call.arrived, 4), ended_at) for call in calls]
    for record in records:
        fields = {
            "request_id": record.id,
            "trace_id": record.trace_id,
            "model": record.model,
            "seconds": record.seconds,
            "tenant": record.tenant,
            "owner": problem.owner,
            "code": problem.code,
            "error": problem.message,
        }
        log.warning("%s %d", record.route, record.status, extra=fields)
    counts = Counter((record.model, record.tenant) for record in records)
    sums = [(model, tenant, Sums(requests=n, errors=n)) for (model, tenant), n in counts.items()]
    summary = Summary(at=ended_at, sums=sums, notable=records[:MOST_NOTABLE], slowest=[])
    publish(summary.model_dump_json().encode())


def _record(call: OpenCall, problem: Problem, seconds: float, ended_at: float) -> RequestRecord:
    return RequestRecord(
        id=call.id,
        trace_id=call.trace_id,
        ended_at=ended_at,
        route=call.route,
        model=safe_text(call.model),
        tenant=safe_text(call.share.name),
        status=problem.status,
        failure=problem,
        seconds=seconds,
        first_token=None,
        prompt_tokens=0,
        cached_tokens=0,
        completion_tokens=0,
        phases=(Phase(name="failed", meaning=PHASES["failed"], start=0, seconds=seconds),),
        attempts=(),
        is_slow=False,
    )
