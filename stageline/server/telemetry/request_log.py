"""A request's id, and its line in the log. The id is all of a client's own text that gets there."""

import logging
import re
import secrets
import time
from dataclasses import asdict, dataclass, field
from http import HTTPMethod

logger = logging.getLogger("stageline.requests")

_ID = re.compile(r"[A-Za-z0-9._:/+=-]{1,128}")
_POLLED = ("/health", "/metrics", "/status")
_CLIENT_GONE = 499


@dataclass(frozen=True)
class Outcome:
    """What became of a request's replies."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    finish_reason: str  # the replies' different ones, with commas between
    queue_s: float | None  # the longest
    first_token_s: float | None


@dataclass
class RequestRecord:
    """It is filled in as the request goes on."""

    id: str
    method: str
    arrived_s: float = field(default_factory=time.monotonic)
    status: int | None = None  # once the response has begun
    outcome: Outcome | None = None

    @classmethod
    def begin(cls, method: str, offered_id: str) -> "RequestRecord":
        """An id that could not stand as one word in a header and in a line is replaced."""
        own_id = offered_id if _ID.fullmatch(offered_id) else f"req_{secrets.token_hex(12)}"
        return cls(own_id, method if method in HTTPMethod.__members__ else "other")

    def log(self, route: str) -> None:
        status = self.status or _CLIENT_GONE
        values = {
            "request_id": self.id,
            "method": self.method,
            "route": route,
            "status": status,
            **(asdict(self.outcome) if self.outcome else {}),
            "duration_s": time.monotonic() - self.arrived_s,
        }
        known = {
            name: round(value, 3) if isinstance(value, float) else value
            for name, value in values.items()
            if value is not None
        }
        if route in _POLLED:
            level = logging.DEBUG
        elif status >= 500 or (self.outcome and "error" in self.outcome.finish_reason):
            level = logging.WARNING
        else:
            level = logging.INFO
        logger.log(level, " ".join(f"{name}={value}" for name, value in known.items()), extra=known)
