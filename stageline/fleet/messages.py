"""What a front and a replica tell each other. A message is a list that begins with its name.

A front sends "generate", "cancel", and "ask" with a number and a question. A replica sends
"samples", "failed", "answer" with that number, and "state" twice a second.
"""

from typing import NamedTuple

from cluster.transport.duplex import Invitation


class Card(NamedTuple):
    """How to reach a replica. It comes through Ray Serve, and all the rest over the link."""

    id: str
    invitation: Invitation
    version: str  # of Stageline


class Profile(NamedTuple):
    """What never changes about a replica."""

    fingerprint: str  # of its weights
    text_hash: str  # of the text side of its model
    kv_dtype: str
    context: int
    kv_tokens: int
    max_running: int
    split: list[str]  # lines for the log


class State(NamedTuple):
    is_ready: bool
    awaits_node: bool
    is_leaving: bool  # Ray Serve is about to end it
    error: str | None  # why its pipeline has stopped
    num_others: int  # replies that other fronts sent


class Offer(NamedTuple):
    """A replica's answer to the marks of some prompts."""

    num_known: list[int]  # of each prompt's leading blocks
    num_others: int
    fill: float  # how much it has been given, from 0 to 1
