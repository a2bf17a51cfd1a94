"""Splits a reply into reasoning, content and tool calls as its text arrives."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from coordinator.text.chat.formats.format import Turn

Kind = Literal["reasoning", "content", "call"]


class Part(NamedTuple):
    """A piece of reasoning or of content, or one whole call."""

    kind: Kind
    text: str  # of a call: its arguments, as JSON
    name: str = ""  # of the tool


class Reader:
    """Joined, its parts do not depend on how the text was cut. A call that is malformed is content.

    Each state is a method, which returns whether another state should look at the text at once.
    """

    def __init__(self, turn: "Turn") -> None:
        self.is_done = False  # the one call that is allowed has come
        self._format, self._tools = turn.format, turn.tools
        self._held, self._is_last = "", False
        self._parts: list[Part] = []
        self._kinds_seen: set[str] = set()
        self._lead = ""  # the last marker, with the blanks before it
        self._num_searched = 0
        # Blanks after a marker are dropped.
        self._is_fresh = turn.is_reasoning and not turn.is_begun
        self._state: Callable[[], bool] = self._say if turn.is_begun else self._begin
        if turn.is_reasoning:
            self._state = self._reason

    @property
    def is_reasoning(self) -> bool:
        return self._state == self._reason

    @property
    def num_held(self) -> int:
        """How many of the last characters it has not passed on yet."""
        return len(self._held)

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._held, self._is_last, self._parts = self._held + text, is_last, []
        while not self.is_done and self._state():
            pass
        return self._parts

    def _begin(self) -> bool:
        opener, text = self._format.thought[0], self._held.lstrip()
        if text.startswith(opener):
            self._held = text[len(opener) :]
            return self._enter(self._reason)
        if opener.startswith(text) and not self._is_last:
            return False
        is_call = self._format.has_bare_calls and self._tools.offered and text.startswith("{")
        self._state = self._call if is_call else self._say
        return True

    def _reason(self) -> bool:
        return bool(self._pass_on("reasoning", self._format.thought[1:])) and self._enter(self._say)

    def _say(self) -> bool:
        form = self._format
        states = {form.opener: self._call} if self._tools.offered else {}
        if not form.is_readable:
            states |= dict(zip(form.thought, (self._reason, self._say)))
        marker = self._pass_on("content", states)
        if marker == form.opener:
            self._state, self._num_searched = self._call, 0
            return True
        return marker is not None and self._enter(states[marker])

    def _call(self) -> bool:
        """A closer may stand inside an argument, so each is tried until the call can be read."""
        closer = self._format.closer
        while closer and (end := self._held.find(closer, self._num_searched)) >= 0:
            if self._read_calls(self._held[:end], self._held[end + len(closer) :]):
                return self._enter(self._say)
            self._num_searched = end + 1
        self._num_searched = max(self._num_searched, len(self._held) - len(closer))
        if not self._is_last:
            return False
        if self._read_calls(self._held, ""):
            return self._enter(self._say)
        self._emit("content", self._lead + self._held)
        return False

    def _read_calls(self, text: str, after: str) -> bool:
        try:
            calls, rest = self._format.read_calls(text, self._tools)
        except (ValueError, RecursionError):
            return False
        self.is_done = not self._tools.is_parallel
        self._parts += calls[:1] if self.is_done else calls
        self._held = after if self._format.closer.startswith(rest) else rest + after
        return True

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state, self._is_fresh = state, True
        return True

    def _pass_on(self, kind: Kind, markers: Collection[str]) -> str | None:
        """Emit the text before the first marker and return that, or else all that is safe."""
        held = self._held
        if found := [(at, marker) for marker in markers if (at := held.find(marker)) >= 0]:
            at, marker = min(found)
            text, end = held[:at].rstrip(), at + len(marker)
            self._emit(kind, text)
            self._lead, self._held = held[len(text) : end], held[end:]
            return marker
        if markers and not self._is_last:
            starts = range(max(0, len(held) - max(map(len, markers))), len(held))
            unsure = (i for i in starts if any(m.startswith(held[i:]) for m in markers))
            held = held[: next(unsure, None)].rstrip()
        self._emit(kind, held)
        self._held = self._held[len(held) :]
        return None

    def _emit(self, kind: Kind, text: str) -> None:
        if self._is_fresh and (text := text.lstrip()):
            self._is_fresh = False
            text = "\n\n" * (kind in self._kinds_seen) + text
        if text:
            self._kinds_seen.add(kind)
            self._parts.append(Part(kind, text))
