"""What a bundle holds of a stream: its steps, and the tables by which the engine chooses and ends them."""

import contextlib
import copy
from collections.abc import Sequence

from jaxrt.errors import InputError
from jaxrt.native.words import WordWriter
from jaxrt.pulse.pulsed import HOLD, Ending, Step
from jaxrt.runtime.streaming.ahead import is_worth_skipping
from jaxrt.runtime.streaming.job import Job, Stage
from jaxrt.runtime.streaming.variant import LADDER, Variant

SHORT_LADDER = (1, 4, 16)
"""Longer steps gain a model without caches little, and its working memory grows with the longest."""


class StreamTables:
    """`ladder` has the sizes of the steps, for a model without caches."""

    def __init__(self, live: Variant, ladder: tuple[int, ...]) -> None:
        self.variant = variant = copy.copy(live)
        schedule = variant.schedule
        variant.ladder = LADDER if schedule.caches else ladder
        variant.skips = is_worth_skipping(variant)
        most = schedule.limit // schedule.pulse
        rows = range(min(2 * variant.ladder[-1], most) + 1)

        def first(start: int, left: int, last: int | None, ending: Ending | None = None) -> Stage | None:
            return next(
                iter(Job(variant, variant.sizes, start, 0, left * schedule.pulse, last, ending).stages), None
            )

        self._cuts = [[(first(0, n, last), first(most - n, n, last)) for n in rows] for last in (None, 0, 1)]
        self._endings = [self._ending(length) for length in schedule.tabled]
        flushes = [0]
        for length in schedule.tabled:
            with contextlib.suppress(InputError):
                flushes.append(Job.ending_at(variant, variant.sizes, length).length // schedule.pulse)
        nowhere, rows = (
            Ending((), (0,) * len(schedule.outputs)),
            range(min(max(flushes), variant.ladder[-1]) + 1),
        )
        self._cuts.append([(stage := first(0, n, None, nowhere), stage) for n in rows])
        stages = (stage for table in self._cuts for row in table for stage in row if stage)
        self.steps: Sequence[Step] = list(
            dict.fromkeys([Step(1), *(stage.step for stage in stages), *[HOLD] * (None in schedule.inputs)])
        )

    def write(self, index: WordWriter) -> None:
        schedule = self.variant.schedule
        index.add(schedule.limit).text(schedule.limit_reason).add(schedule.lap, schedule.regular)
        index.add(self.steps.index(HOLD) if HOLD in self.steps else -1, len(schedule.faults))
        for fault in schedule.faults:
            index.text(fault)
        index.add(len(self._endings))
        for ending in self._endings:
            refusal, row = (ending, Ending((), ())) if isinstance(ending, str) else ("", ending)
            index.text(refusal).numbers(row.lengths).numbers(count or 0 for count in row.outputs)
        for table in self._cuts:
            index.add(len(table))
            for stage in (stage for row in table for stage in row):
                index.add(*((self.steps.index(stage.step), stage.used) if stage else (-1, 0)))

    def _ending(self, length: int) -> Ending | str:
        try:
            ending = Job.ending_at(self.variant, self.variant.sizes, length).ending
        except InputError as error:
            return str(error).partition(", ")[2]  # The engine names the length itself.
        assert ending is not None
        return ending
