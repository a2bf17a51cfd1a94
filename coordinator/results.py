"""What callers get back."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Delta:
    """The next piece of a stream. Text may lag behind tokens, to keep characters whole."""

    text: str
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    finish_reason: str | None = None  # on the last piece


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # a stop token is here, though not in the text
    finish_reason: str  # "stop" or "length"
    prompt_tokens: int
    cached_tokens: int  # prompt tokens that came from the prefix cache
    prefill_s: float  # from leaving the queue to the first token
    decode_s: float  # from the first token to the last
    logprobs: list[float] | None = None  # one for each token
    top_logprobs: list[dict[int, float]] | None = None  # token id to log-probability, falling
    prompt_logprobs: list[float] | None = None  # each prompt token after the first
    prompt_top_logprobs: list[dict[int, float]] | None = None
    prompt_token_ids: list[int] | None = None  # with return_token_ids


@dataclass(frozen=True)
class StageStatus:
    index: int
    node: str
    pid: int
    layers: range
    device: str
    kernels: str
    threads: int
    weight_bytes: int
    kv_bytes: int
    working_bytes: int  # an estimate of everything else
    busy_s: float = 0.0  # time spent computing
    hop_s: float = 0.0  # the mean time that a Step takes to reach this stage when it is free
    experts_device: str | None = None  # "cpu" or "cuda", if the model has routed experts
    is_lost: bool = False  # it has died or gone silent, and the pipeline is not yet whole again
    numa_nodes: tuple[int, ...] = ()  # whose cores and memory it is bound to
    disk_bytes: int = 0  # of tables that it reads by row, which are not among its `weight_bytes`


@dataclass(frozen=True)
class Event:
    """A failure, a recovery or a move. The log has the same line."""

    time: float  # seconds since 1970
    kind: str
    message: str


@dataclass(frozen=True)
class StepRecord:
    """A Step that has come back. Times are on the coordinator's `time.monotonic`."""

    pipeline: str  # "main" or "prefill"
    epoch: int
    sequence: int
    prompt_tokens: int
    decode_tokens: int  # drafts included
    sent_s: float
    timings: tuple[tuple[float, float], ...]  # when each stage began and ended


@dataclass(frozen=True)
class Status:
    model: str
    runtime: str
    exact: bool  # whether the output is the same to the bit for every split, chunk and batch
    context: int
    chunk: int
    kv_tokens: int
    free_kv_tokens: int  # blocks that only the prefix cache holds count as free
    stages: tuple[StageStatus, ...]
    running: int = 0
    waiting: int = 0
    steps: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    epoch: int = 0  # rises when a Step is lost or fails
    error: str | None = None  # why the pipeline has stopped
    is_ready: bool = True  # false during a recovery, and once it has stopped
    recoveries: int = 0
    events: tuple[Event, ...] = ()  # the latest ones, oldest first
    prefill_stages: tuple[StageStatus, ...] = ()  # the second pipeline, while it is up
    handoffs: int = 0  # prompts that it has read and handed over
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # drafts that were right
    sampling: dict[str, float] = field(default_factory=dict)  # the model's own defaults
    revision: str | None = None  # the commit that a Hub model was loaded from
    # Tokens that were not computed again, by where they were: pool, memory, disk or network.
    hit_tokens: dict[str, int] = field(default_factory=dict)
    stored_bytes: dict[str, int] = field(default_factory=dict)  # in memory and on disk, in all
    draft_stages: tuple[StageStatus, ...] = ()  # the draft model's one, if there is any
    is_below_plan: bool = False  # it has fewer stages or GPUs than were planned, or less KV
    spares: tuple[str, ...] = ()  # the addresses of idle nodes that could take layers
    drained: tuple[str, ...] = ()  # those that are kept free of layers until `restore`
