"""How often each kind of guess has been right: in one request, and in all before it."""

from weakref import WeakKeyDictionary

from coordinator.scheduler.request import Guess, Request

# A guess's kind is its drafter's first kind plus its sureness, from 0 to 3.
MODEL, FORCED = 4, 8  # those of n-grams begin at 0
ANY_OF_MODEL = 9  # not a guess's own kind: it stands for one that has yet to be made
_FIRST_CHANCES = (0.2, 0.4, 0.6, 0.85, 0.3, 0.55, 0.8, 0.95, 0.9, 0.7)
_WEIGHT = 4  # of what was expected beforehand, in guesses
_KEPT, _KEPT_BY_ALL = 0.98, 0.998  # at each token, so a drafter that was dropped is tried again


class _Tally:
    def __init__(self, kept: float) -> None:
        self._kept = kept
        self._right, self._tried = [0.0] * len(_FIRST_CHANCES), [0.0] * len(_FIRST_CHANCES)

    def add(self, kind: int, is_right: bool) -> None:
        for own in (kind, ANY_OF_MODEL) if is_of_model(kind) else (kind,):
            self._right[own] += is_right
            self._tried[own] += 1

    def age(self, num_tokens: int) -> None:
        kept = self._kept**num_tokens
        self._right = [kept * count for count in self._right]
        self._tried = [kept * count for count in self._tried]

    def chance(self, kind: int, expected: float) -> float:
        return (self._right[kind] + _WEIGHT * expected) / (self._tried[kind] + _WEIGHT)


class TrackRecord:
    """Guesses are marked whether they were sent or not, so drafting that has stopped can resume."""

    def __init__(self, first: int, of_all: _Tally) -> None:
        self.guesses: list[Guess] = []  # that have yet to be marked
        self._first, self._own, self._of_all = first, _Tally(_KEPT), of_all

    def mark(self, token_ids: list[int]) -> None:
        if not (new := token_ids[self._first :]):
            return
        self._first = len(token_ids)
        for tally in (self._own, self._of_all):
            tally.age(len(new))
        for truth in new[: len(self.guesses)]:
            guess, kind = self.guesses.pop(0)
            for tally in (self._own, self._of_all):
                tally.add(kind, guess == truth)
            if guess != truth:
                self.guesses.clear()
                break

    def chance(self, kind: int) -> float:
        first = _FIRST_CHANCES[kind]
        usual = self._of_all.chance(kind, first)
        # Whether a text repeats itself says less about the next one.
        return self._own.chance(kind, usual if kind >= MODEL else (usual + first) / 2)


class TrackRecords:
    def __init__(self) -> None:
        self._of_all = _Tally(_KEPT_BY_ALL)
        self._records: WeakKeyDictionary[Request, TrackRecord] = WeakKeyDictionary()

    def of(self, request: Request) -> TrackRecord:
        if (record := self._records.get(request)) is None:
            record = self._records[request] = TrackRecord(len(request.token_ids), self._of_all)
        return record


def is_of_model(kind: int) -> bool:
    return MODEL <= kind < FORCED
