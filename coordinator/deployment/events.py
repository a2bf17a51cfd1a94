"""What has happened to the pipelines. Each event is one line in the log, and shows in `status`."""

import logging
import time
from collections import deque

from coordinator.results import Event

logger = logging.getLogger("stageline")

_KEPT = 100


class Events:
    def __init__(self) -> None:
        self.latest: deque[Event] = deque(maxlen=_KEPT)

    def add(self, kind: str, message: str) -> None:
        self.latest.append(Event(time.time(), kind, message))
        logger.warning("%s", message)
