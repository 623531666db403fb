"""Decides how far to draft, from what steps have cost and how often guesses have been right.

One more guess costs a step of the draft model, and a row in the step that checks it. It yields a
token if it is right and so are all before it. It is worth making if that chance is higher than the
number of tokens that the same time would yield otherwise.

A *trial* is a short draft that is made regardless, to learn whether drafting pays.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs

from triolet._protocol import Sampling

MEMORY = 100  # An average mostly reflects this many of the latest observations.
MIN_TIMINGS = 4  # Of each model, before their costs are believed.
TRIAL_INTERVAL = 32  # While drafting doesn't pay, it is still tried once in so many steps.
TRIAL_LENGTH = 2  # The first guess shares its step with catching up, so it takes two to time one.
CONFIDENCE_LEVELS = 8

# Until steps of different sizes have been timed, a row is taken to add this share to a step.
_ROW_SHARE, _ROW_SHARE_WEIGHT = 0.05, 20


@attrs.define
class Average:
    """A running mean that forgets. Its initial value counts as *count* observations."""

    value: float = 0.0
    count: int = 0

    def add(self, sample: float) -> None:
        self.count = min(self.count + 1, MEMORY)
        self.value += (sample - self.value) / self.count


class StepCost:
    """Learns how long one model's small steps take, by their number of rows.

    It fits a straight line, and notes how far each size lies from it. Kernels work on several rows
    at a time, so one more row may be nearly free at one size and dear at the next.
    """

    def __init__(self) -> None:
        self._slope = 0.0
        self._departures: dict[int, Average] = defaultdict(lambda: Average(1, count=4))
        self._rows, self._seconds = Average(), Average()
        self._squares, self._products = Average(), Average()

    @property
    def is_known(self) -> bool:
        return self._seconds.count >= MIN_TIMINGS and self._seconds.value > 0

    def seconds(self, rows: int) -> float:
        return self._line(rows) * self._departures[rows].value

    def observe(self, rows: int, seconds: float) -> None:
        if self.is_known:  # A step that lost its core for a while must not tilt the line.
            seconds = min(seconds, 2 * self.seconds(rows))
            self._departures[rows].add(seconds / self._line(rows))
        self._rows.add(rows)
        self._seconds.add(seconds)
        self._squares.add(rows * rows)
        self._products.add(rows * seconds)
        mean_rows, mean_seconds = self._rows.value, self._seconds.value
        prior = _ROW_SHARE_WEIGHT / self._rows.count
        variance = self._squares.value - mean_rows * mean_rows + prior
        covariance = self._products.value - mean_rows * mean_seconds
        slope = (covariance + prior * _ROW_SHARE * mean_seconds) / variance
        self._slope = min(max(slope, 0), mean_seconds / mean_rows)  # So that no step is free.

    def doubt(self) -> None:
        """Let the next few timings outweigh all the earlier ones."""
        for average in self._rows, self._seconds, self._squares, self._products:
            average.count = min(average.count, MIN_TIMINGS)

    def _line(self, rows: int) -> float:
        return self._seconds.value + self._slope * (rows - self._rows.value)


class Calibration:
    """Learns how often a guess is right, by the probability that the draft model gave it."""

    def __init__(self) -> None:
        self._hit_rates = [
            Average((level + 1) / CONFIDENCE_LEVELS, count=8) for level in range(CONFIDENCE_LEVELS)
        ]

    def hit_rate(self, confidence: float) -> Average:
        return self._hit_rates[min(int(confidence * CONFIDENCE_LEVELS), CONFIDENCE_LEVELS - 1)]


@attrs.define(eq=False)
class Draft:
    """The guesses that one reply has so far, in the step that is being prepared."""

    most: int
    hit_rate: float  # The chance that a guess which is yet to be made is right.
    _calibration: Calibration
    tokens: list[int] = attrs.field(factory=list)
    chance: float = 1.0  # That all the tokens are right.
    _confidences: list[float] = attrs.field(factory=list)

    def add(self, token: int, confidence: float) -> None:
        self.tokens.append(token)
        self._confidences.append(confidence)
        self.chance *= self._calibration.hit_rate(confidence).value

    def learn(self, drawn: Sequence[int]) -> None:
        """Compare the guesses with the served model's draws, up to the first that was wrong."""
        for guess, confidence, token in zip(self.tokens, self._confidences, drawn, strict=False):
            self._calibration.hit_rate(confidence).add(guess == token)
            if guess != token:
                break


class DraftPolicy:
    """Aims at the most tokens a second. It has no clock: its owner reports how long steps took.

    Attributes:
        checking: What the served model's steps cost.
        guessing: What the draft model's steps cost.
    """

    def __init__(self) -> None:
        self.checking, self.guessing = StepCost(), StepCost()
        self._greedy, self._sampled = Calibration(), Calibration()  # Sampled draws agree less.
        self._num_idle_steps = 0
        self._is_resting = False
        self._is_trial = True
        self._tokens_per_second = 0.0  # What the step that is being prepared can hope for.

    def new_draft(self, most: int, hit_rate: float, sampling: Sampling) -> Draft:
        return Draft(most, hit_rate, self._sampled if sampling.temperature else self._greedy)

    def begin(self, drafts: Sequence[Draft], num_rows: int) -> list[Draft]:
        """Return the drafts that are worth beginning, for a step that has *num_rows* without."""
        if is_due := self._num_idle_steps >= TRIAL_INTERVAL:
            self._is_resting = False
            self.guessing.doubt()  # The machine may only have been busy when it was last timed.
        self._is_trial = is_due or not (self.checking.is_known and self.guessing.is_known)
        if not self._is_trial:
            seconds = self.checking.seconds(num_rows)
            self._tokens_per_second = max(
                (num_rows + more_tokens) / (seconds + more_seconds)
                for more_tokens, more_seconds in [(0, 0), *self._prospects(drafts, num_rows)]
            )
        chosen = [] if self._is_resting else self.worth_extending(drafts, num_rows)
        self._num_idle_steps = 0 if chosen else self._num_idle_steps + 1
        return chosen

    def rest(self) -> None:
        """Draft nothing until the next trial."""
        self._is_resting = True

    def worth_extending(self, drafts: Sequence[Draft], num_rows: int) -> list[Draft]:
        """Return those that should get one more guess, in a step that has *num_rows* so far."""
        drafts = [draft for draft in drafts if len(draft.tokens) < draft.most]
        if self._is_trial:
            return [draft for draft in drafts if len(draft.tokens) < TRIAL_LENGTH]
        drafts.sort(key=lambda draft: draft.chance * draft.hit_rate, reverse=True)
        best, most_gain = [], 0.0
        for count in range(1, len(drafts) + 1):
            for num_tokens, seconds in self._prospects(drafts[:count], num_rows):
                if (gain := num_tokens - seconds * self._tokens_per_second) > most_gain:
                    best, most_gain = drafts[:count], gain
        return best

    def _prospects(self, drafts: Sequence[Draft], num_rows: int) -> Iterator[tuple[float, float]]:
        """Yield the tokens and the seconds that one more guess for each would add, and so on.

        The drafts share the draft model's steps. A dear row may be worth the cheap ones after it.
        """
        num_tokens, before = 0.0, self.checking.seconds(num_rows)
        for length in range(1, 1 + min(draft.most - len(draft.tokens) for draft in drafts)):
            num_tokens += sum(draft.chance * draft.hit_rate**length for draft in drafts)
            checking = self.checking.seconds(num_rows + length * len(drafts)) - before
            yield num_tokens, checking + length * self.guessing.seconds(len(drafts))
