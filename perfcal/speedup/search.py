"""Choosing a setting from noisy runs, and confirming it on fresh ones. Nothing here runs a program.

The search changes one factor of the best setting at a time, and tries every value of it. Only
settings that may still be the best are run again. The winner's times are flattered by its having
won, so they are then put aside: the gain comes from new pairs of runs, back to back.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from perfcal.significance import ratio_interval
from perfcal.speedup.settings import Setting, SettingSpace

#: Each change must gain this much, so that of equals the setting with the fewest variables wins.
LEAST_GAIN = 1.03
#: The most that a shared machine is taken to slow a run, where the runs are too few to show it.
_INTERFERENCE = 1.5
#: After one, two and three runs, a setting runs again if its quickest run is within this factor of
#: the best setting. A first run may have waited for a library's files, and so decides nothing.
_STILL_IN_RACE = (math.inf, 1.06, 1.02)
#: A run is ended at this multiple of the time expected, plus what a busy machine adds to a start.
_CUT_OFF, _CUT_OFF_SECONDS = 2.0, 0.5
_USUAL_PAIRS, _MOST_PAIRS = 5, 15
_LAST_CHANCES = 3
#: The standard deviation of a gain between one hour and the next is at least this...
_LEAST_DEVIATION = 0.01
#: ...and this part of its logarithm, since it grows or shrinks with the state of the machine.
#: Runs that follow each other closely cannot show that.
_GAIN_VARIATION = 0.1
#: The share of the pairs that is left out at each end, for interference in one of the two runs.
_TRIM = 0.2


class RejectedError(Exception):
    """A setting cannot be used. The message says why."""


class TooSlowError(RejectedError):
    """A run was ended at its limit."""


class BudgetSpentError(Exception):
    """The budget ended during a run."""


class Runner(Protocol):
    def time(self, setting: Setting, limit: float) -> float:
        """The seconds of one run, which is ended after `limit`. Raises the errors above."""

    def seconds_left(self) -> float: ...


@dataclass
class SettingTimes:
    """The runs of one setting that had a part in the choice."""

    setting: Setting
    times: list[float] = field(default_factory=list)
    rejected: RejectedError | None = None
    is_last_run_too_slow: bool = False

    @property
    def seconds(self) -> float:
        """The mean of the quicker half of the runs, since disturbances only add time."""
        return statistics.fmean(sorted(self.times)[: (len(self.times) + 1) // 2])

    @property
    def is_unusable(self) -> bool:
        """Whether it was rejected for anything but its time, which is then unknown."""
        return self.rejected is not None and not isinstance(self.rejected, TooSlowError)

    @property
    def penalty(self) -> float:
        return LEAST_GAIN**self.setting.changes


class Gain(NamedTuple):
    """The old time over the new, with its 95% interval."""

    speedup: float
    low: float
    high: float

    @property
    def is_real(self) -> bool:
        return self.low > 1 and self.speedup >= LEAST_GAIN


def paired_gain(pairs: Sequence[tuple[float, float]]) -> Gain:
    """Of pairs of an old time and a new one. Interference that covers both cancels."""
    logs = [math.log(old / new) for old, new in pairs]
    floor = math.hypot(_LEAST_DEVIATION, _GAIN_VARIATION * statistics.median(logs))
    if len(logs) < 3:  # too few to show their scatter, so interference is allowed for instead
        floor = math.hypot(floor, (math.log(_INTERFERENCE) + max(logs) - min(logs)) / 2)
        logs = [statistics.fmean(logs)]
    return Gain(*ratio_interval(logs, floor, trim=_TRIM))


@dataclass
class Confirmation:
    """Fresh runs of the program as it is and with one setting."""

    setting: Setting
    pairs: list[tuple[float, float]] = field(default_factory=list)

    @property
    def gain(self) -> Gain:
        return paired_gain(self.pairs)

    @property
    def is_settled(self) -> bool:
        if len(self.pairs) < _USUAL_PAIRS:
            return False
        speedup, low, _ = self.gain
        # At least half of the gain should be certain.
        return speedup < LEAST_GAIN or low**2 > speedup or len(self.pairs) == _MOST_PAIRS


class SettingSearch:
    """One search. `seconds` is the time of one run of the program as it is."""

    def __init__(self, space: SettingSpace, runner: Runner, seconds: float) -> None:
        self._space, self._runner, self._budget = space, runner, runner.seconds_left()
        self.baseline = SettingTimes(space.baseline, [seconds])
        self.tried = {space.baseline: self.baseline}
        self.untried: set[Setting] = set()  # for lack of time

    @property
    def best(self) -> SettingTimes:
        return min(self._usable(), key=lambda each: each.seconds * each.penalty)

    @property
    def runs_needed(self) -> int:
        """About how many it takes to try all the settings that were wanted, and to confirm one."""
        return len(_STILL_IN_RACE) * (len(self.tried) + len(self.untried)) + 2 * _USUAL_PAIRS

    def explore(self) -> None:
        """Change one factor at a time, until the best setting has no untried neighbour."""
        likeliest = self._space.single_changes()
        if 2 * (len(likeliest) + _USUAL_PAIRS) * self.baseline.seconds > self._budget:
            self._try(likeliest)  # the first factor alone could take all the time
        count = 0
        while count < len(self.tried):
            count = len(self.tried)
            for factor in self._space.factors:
                self._try(self._space.neighbours(self.best.setting, factor))
                self._race(_STILL_IN_RACE[:1])
        self._race(_STILL_IN_RACE)
        self._simplify()

    def confirm(self) -> Confirmation | None:
        """Pairs of runs with the winner."""
        while (winner := self.best) is not self.baseline:
            confirmation = self._confirm(winner)
            if winner.rejected is None:
                return confirmation
        return None

    def credit(self, setting: Setting) -> dict[Setting, float]:
        """For each setting that lacks one of its changes, how many times as long that took."""
        usable = {each.setting: each.seconds for each in self._usable()}
        simpler = filter(usable.__contains__, self._space.simpler(setting))
        return {each: usable[each] / usable[setting] for each in simpler}

    def _usable(self) -> list[SettingTimes]:
        return [each for each in self.tried.values() if each.times and each.rejected is None]

    def _try(self, settings: Sequence[Setting]) -> None:
        for setting in settings:
            if setting not in self.tried:
                each = SettingTimes(setting)
                self._run(each)
                if each.times or each.rejected:
                    self.tried[setting] = each
                    self.untried.discard(setting)
                else:
                    self.untried.add(setting)

    def _race(self, slacks: Sequence[float]) -> None:
        """Run the contenders again in rounds, which spreads each one's runs over time."""
        for runs, slack in enumerate(slacks, 1):
            bar = slack * self.best.seconds * self.best.penalty
            contenders = [each for each in self._usable() if min(each.times) * each.penalty < bar]
            for each in contenders if len(contenders) > 1 else ():
                if len(each.times) <= runs:
                    self._run(each)

    def _simplify(self) -> None:
        """Give the settings that lack one of the winner's changes last chances to equal it."""
        winners: list[SettingTimes] = []
        while (best := self.best) not in winners:
            winners.append(best)
            self._try(simpler := self._space.simpler(best.setting))
            close = [
                each
                for each in self._usable()[1:]  # confirming does this for the baseline
                if each.setting in simpler and each.seconds < _INTERFERENCE * best.seconds
            ]
            for each in [*close, best] * _LAST_CHANCES if close else ():
                if self.best is best:
                    self._run(each)

    def _run(self, each: SettingTimes) -> None:
        """Add a run, unless its time is needed for confirming, which gets up to half the budget."""
        left, best = self._runner.seconds_left(), self.best.seconds
        pair = best + self.baseline.seconds
        # Once there is a winner to confirm, a run that takes until its limit must not prevent that.
        cost = best if self.best is self.baseline else _CUT_OFF * best + _CUT_OFF_SECONDS
        if left - cost >= max(pair, min(_USUAL_PAIRS * pair, self._budget / 2)):
            if (seconds := self._time(each, max([best, *each.times]))) is not None:
                each.times.append(seconds)
            elif each.rejected is None and each.is_last_run_too_slow:
                self._run(each)

    def _time(self, each: SettingTimes, expected: float) -> float | None:
        limit = math.inf if each is self.baseline else _CUT_OFF * expected + _CUT_OFF_SECONDS
        was_too_slow, each.is_last_run_too_slow = each.is_last_run_too_slow, False
        try:
            return self._runner.time(each.setting, limit)
        except RejectedError as error:
            each.is_last_run_too_slow = isinstance(error, TooSlowError)
            if was_too_slow or not each.is_last_run_too_slow:  # one slow run rejects nothing
                each.rejected = error
        except BudgetSpentError:
            pass
        return None

    def _confirm(self, winner: SettingTimes) -> Confirmation | None:
        found, old = Confirmation(winner.setting), self.baseline.seconds
        pair = old + winner.seconds
        while not found.is_settled and self._runner.seconds_left() > pair:
            # Each goes first in turn, so that a drift favours neither.
            order: list[SettingTimes] = [winner, self.baseline][
                :: -1 if len(found.pairs) % 2 else 1
            ]
            times = {
                e.setting: self._time(e, max(self.baseline.times) * _INTERFERENCE) for e in order
            }
            if winner.rejected:
                return None
            if (old_run := times[self.baseline.setting]) and (new_run := times[winner.setting]):
                found.pairs.append((old_run, new_run))
        return found if found.pairs else None
