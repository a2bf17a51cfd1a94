"""Splits a reply into reasoning, content and tool calls as its text arrives."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

from coordinator.text.chat.formats.scanner import Scanner

if TYPE_CHECKING:
    from coordinator.text.chat.formats.format import Turn

Kind = Literal["reasoning", "content", "call"]
_MOST_READINGS = 16  # of a call's text, on average over its characters


class Part(NamedTuple):
    """A piece of reasoning or of content, or one whole call."""

    kind: Kind
    text: str  # of a call: its arguments, as JSON
    name: str = ""  # of the tool


class Reader:
    """Joined, its parts do not depend on how the text was cut. A call that is malformed is content.

    Each state is a method, which returns whether to go on at once or to wait for more text.
    Its work is linear in the text, whatever that holds.
    """

    def __init__(self, turn: "Turn") -> None:
        self.is_done = False  # the one call that is allowed has come
        self._format, self._tools = turn.format, turn.tools
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._kinds_seen: set[str] = set()
        self._lead = ""  # the last marker, with the blanks before it
        self._num_tried = 0  # characters that were read in vain as the present call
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
        return self._scanner.num_held

    def feed(self, text: str, is_last: bool) -> list[Part]:
        self._parts = []
        if not self.is_done:
            self._scanner.add(text, is_last)
        while not self.is_done and self._state():
            pass
        return self._parts

    def _begin(self) -> bool:
        scanner, opener = self._scanner, self._format.thought[0]
        start = scanner.peek_past_blanks(len(opener))
        if start == opener:
            scanner.read_until((opener,))
            scanner.take()
            return self._enter(self._reason)
        if opener.startswith(start) and not scanner.is_last:
            return False
        is_call = self._format.has_bare_calls and self._tools.offered and start.startswith("{")
        self._state = self._call if is_call else self._say
        return True

    def _reason(self) -> bool:
        return bool(self._pass_on("reasoning", self._format.thought[1:])) and self._enter(self._say)

    def _say(self) -> bool:
        form = self._format
        states = {form.opener: self._call} if self._tools.offered else {}
        if not form.is_readable:
            states |= dict(zip(form.thought, (self._reason, self._say)))
        marker = self._pass_on("content", (*states,))
        if marker == form.opener:
            self._state, self._num_tried = self._call, 0
            return True
        return bool(marker) and self._enter(states[marker])

    def _call(self) -> bool:
        """A marker may stand inside an argument, so the call is tried at each until it can be read.

        Among very many, it is tried at ever fewer. That may delay the call, but does not change it.
        """
        scanner, form = self._scanner, self._format
        while marker := scanner.read_until((form.opener, form.closer or form.opener)):
            if self._num_tried <= _MOST_READINGS * scanner.num_kept:
                self._num_tried += scanner.num_kept
                if self._end_call(marker):
                    return True
            scanner.keep(marker)
        if not scanner.is_last:
            return False
        if self._end_call(""):
            return True
        self._emit("content", self._lead + scanner.take())
        return False

    def _end_call(self, marker: str) -> bool:
        """Whether a call stands before this marker. If so, reading goes on just after the call."""
        scanner, closer = self._scanner, self._format.closer
        if (rest := self._read_calls(scanner.kept())) is None:
            return False
        scanner.take()
        rest += marker
        if closer and closer in rest:
            stray, _, rest = rest.partition(closer)
            scanner.keep(stray)
        elif closer.startswith(rest):  # the reply was cut off in its closer
            rest = ""
        scanner.unread(rest)
        return self._enter(self._say)

    def _read_calls(self, text: str) -> str | None:
        """Emit the calls at the front and return the rest, or else None."""
        try:
            calls, rest = self._format.read_calls(text, self._tools)
        except (ValueError, RecursionError):
            return None
        self.is_done = not self._tools.is_parallel
        self._parts += calls[:1] if self.is_done else calls
        return rest

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state, self._is_fresh = state, True
        return True

    def _pass_on(self, kind: Kind, markers: tuple[str, ...]) -> str:
        """Emit the text before the first marker and return that, or else all that is safe."""
        scanner = self._scanner
        if marker := scanner.read_until(markers):
            self._emit(kind, scanner.take_words())
            self._lead = scanner.take() + marker
        elif markers and not scanner.is_last:  # a marker may yet follow the blanks
            self._emit(kind, scanner.take_words())
        else:
            self._emit(kind, scanner.take())
        return marker

    def _emit(self, kind: Kind, text: str) -> None:
        if self._is_fresh and (text := text.lstrip()):
            self._is_fresh = False
            text = "\n\n" * (kind in self._kinds_seen) + text
        if text:
            self._kinds_seen.add(kind)
            self._parts.append(Part(kind, text))
