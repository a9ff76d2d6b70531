"""A stage in memory that says what each consumer's deliveries cost."""

import math
import time
import tracemalloc
from collections import Counter, defaultdict
from typing import Unpack

from claimcheck.cdk.options import ConsumerOptions
from claimcheck.cdk.settings import SettingKeywords
from claimcheck.runtime.attempt import Setup
from claimcheck.testing import Stage


class MeteredStage(Stage):
    def __init__(self, **settings: Unpack[SettingKeywords]) -> None:
        super().__init__(**settings)
        self.usage_of: dict[str, Counter[str]] = defaultdict(Counter)
        self.seconds_of: dict[str, float] = defaultdict(float)
        self.traced: str | None = None  # the consumer whose deliveries' memory is measured
        self.peak_mib = 0.0  # the most that one of those had allocated at once
        self._next_sweep = math.inf  # a sweep would resend the checks that a case holds back

    def _deliver(self, setup: Setup, options: ConsumerOptions, message_id: str) -> None:
        before, started = self.usage.copy(), time.process_time()
        if is_traced := options.name == self.traced:
            tracemalloc.start()  # only now, which leaves out all that the stand-ins already hold
        super()._deliver(setup, options, message_id)
        if is_traced:
            self.peak_mib = max(self.peak_mib, tracemalloc.get_traced_memory()[1] / 2**20)
            tracemalloc.stop()
        self.seconds_of[options.name] += time.process_time() - started
        self.usage_of[options.name] += self.usage - before

    def deliver_until(self, consumer: str, deliveries: int) -> None:
        """Stops once that consumer has had so many more."""
        goal = self.usage_of[consumer]["deliveries"] + deliveries
        with self._asking():
            while self.usage_of[consumer]["deliveries"] < goal:
                assert self._step(math.inf), f"{consumer} has nothing left to deliver"
