"""How one request's tokens are chosen, and when it ends."""

import hashlib
import secrets
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from pydantic import Field, field_validator

from coordinator.validated import Validated
from stages.step import MAX_TOP, Pick

_GREEDY_BELOW = 1e-6  # dividing by less overflows, and the outcome would be greedy anyway
_StopString = Annotated[str, Field(min_length=1, max_length=1024)]


class Sampling(Validated):
    overhang: ClassVar[int] = 0  # 1 allows a last token past the context, which is never read

    max_tokens: int | None = Field(
        default=None,
        ge=0,
        description="Most tokens to generate. Default: until the context is full.",
    )
    temperature: float = Field(
        default=1.0, ge=0, le=1e6, description="0 takes the likeliest token."
    )
    top_p: float = Field(
        default=1.0,
        ge=0,
        le=1,
        description="Keep the likeliest tokens up to this mass. 0 or 1 is off.",
    )
    top_k: int = Field(default=0, ge=0, description="Keep this many tokens. 0 is off.")
    min_p: float = Field(
        default=0.0, ge=0, le=1, description="Drop tokens below this share of the likeliest one."
    )
    seed: int | None = Field(default=None, description="The same seed gives the same tokens.")
    stop: tuple[_StopString, ...] = Field(
        default=(), max_length=256, description="Text that ends the reply and is left out of it."
    )
    stop_token_ids: tuple[int, ...] = Field(
        default=(), description="More tokens that end the reply."
    )
    ignore_eos: bool = Field(default=False, description="Go on past the model's own stop tokens.")
    echo: bool = Field(default=False, description="Begin the text with the prompt.")
    logprobs: bool = Field(
        default=False, description="Report log-probabilities, before temperature."
    )
    top_logprobs: int = Field(
        default=0, ge=0, le=MAX_TOP, description="Report this many alternatives too."
    )

    @field_validator("stop", mode="before")
    @classmethod
    def _allow_one_string(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    def choices(self, n: int) -> list["Sampling"]:
        """Settings for n different replies to one prompt. The first is these settings."""
        if self.seed is None:
            return [self] * n
        return [self.replace(seed=_mix(self.seed, f"choice {i}")) if i else self for i in range(n)]

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs or self.top_logprobs > 0

    def pick(self, vocab_size: int) -> Pick:
        return Pick(
            row=0,
            temperature=self.temperature if self.temperature >= _GREEDY_BELOW else 0.0,
            top_k=min(self.top_k, vocab_size),
            top_p=self.top_p or 1.0,
            min_p=self.min_p,
            logprobs=self.wants_logprobs,
            num_top=min(self.top_logprobs, vocab_size),
        )

    def uniforms(self) -> Callable[[int], float]:
        """Each position's number in [0, 1). It is a pure function, so there is no state to lose."""
        seed = secrets.randbits(64) if self.seed is None else self.seed
        return lambda position: (_mix(seed, position) >> 40) / (1 << 24)


def _mix(seed: int, salt: object) -> int:
    digest = hashlib.blake2b(f"{seed:x} {salt}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")
