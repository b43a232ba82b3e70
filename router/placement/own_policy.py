"""Guards a policy that an operator wrote, so that its faults cost no request."""

import logging
import math
from dataclasses import replace
from itertools import islice

from router.placement.policies import Choice, Policy, least_work

log = logging.getLogger(__name__)

REPORT_EVERY_S = 60.0


class OwnPolicy:
    """Where the policy raises, or gives no usable scores, `least_work` chooses instead."""

    def __init__(self, name: str, policy: Policy) -> None:
        self.name, self.failures = name, 0
        self._policy, self._reported_at = policy, -math.inf

    def __call__(self, choice: Choice) -> list[float]:
        try:
            return self._scores(choice)
        except (Exception, SystemExit):
            self.failures += 1
            # The time is infinite when breakers are ignored, which must not silence later reports.
            if self._reported_at + REPORT_EVERY_S <= choice.now < math.inf:
                self._reported_at = choice.now
                log.exception("the policy %s failed, so least_work chose instead", self.name)
            return least_work(choice)

    def _scores(self, choice: Choice) -> list[float]:
        count = len(choice.targets)
        # The lists are copied, since the policy might sort them.
        given = self._policy(
            replace(choice, targets=choice.targets[:], uncached=choice.uncached[:])
        )
        scores = list(map(float, islice(given, count + 1)))
        if len(scores) != count or any(map(math.isnan, scores)):
            raise ValueError(
                f"expected a number for each of {count} targets, and got {scores[:16]}"
            )
        return scores
