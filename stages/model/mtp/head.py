"""Runs a multi-token head, after the last stage has sampled.

At each position the head takes that position's token and the model's hidden row of the one before.
So its KV depends on no later token, and a block's key covers it as it covers any layer's.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from stages.kernels.interface import Kernels
from stages.model.logits import Logits
from stages.model.mtp.chain import Chain
from stages.model.mtp.hidden_rows import HiddenRows
from stages.model.mtp.join import HIDDEN, StreamsJoin
from stages.model.shard import Shard
from stages.model.spec import ModelSpec
from stages.model.weights import Weights
from stages.model.workspace import Workspace
from stages.step import Capacity, Pick, Sample, Span
from stages.tensors.weight_types import WeightType

MAX_ROWS = 256  # at a time, which keeps its buffers small
MAX_CHAINS = 8  # likewise. Each has a spare page in every pool.


class MtpHead:
    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        kv_type: WeightType,
        capacity: Capacity,
        max_rows: int,
    ) -> None:
        """The spec and the weights are the head's own."""
        assert spec.join is not None
        self._spec, self._join, self._weights = spec, spec.join, weights
        self._max_rows = max(MAX_CHAINS, min(max_rows, MAX_ROWS))
        blocks, window_blocks, slots = capacity
        self._first_spare = Capacity(blocks, window_blocks or blocks, max(1, slots))
        counts = self._spare(MAX_CHAINS)
        counts = counts if window_blocks else counts._replace(num_window_blocks=0)
        self.shard = Shard(spec, [0], kernels, kv_type, counts, self._max_rows)
        self._work = work = Workspace(spec, [0], kernels, self.shard, self._max_rows)
        self._hidden_rows = HiddenRows(self.shard.pages_of(0)[HIDDEN])
        self._run_embedding = kernels.record(self._embedding)
        self._run_up_to_kv = kernels.record(partial(self._layer, stops_at_kv=True))
        self._run_layer = kernels.record(self._layer)
        self._read_hidden = self.hidden_reader(work, weights)
        self._logits = Logits(work, weights, MAX_CHAINS)

    def hidden_reader(self, work: Workspace, weights: Weights) -> Callable[[], np.ndarray]:
        """Gives the rows that a model or the head has just computed, as the head takes them."""
        kernels, batch = work.kernels, work.batch
        if isinstance(self._join, StreamsJoin):
            return lambda: np.asarray(kernels.read(work.stream, batch.num_rows))
        normed = work.buffer("final rows", work.model.hidden_size)
        run_norm = kernels.record(lambda: work.norm(work.x, weights.final_norm, out=normed))

        def read() -> np.ndarray:
            run_norm()
            return np.asarray(kernels.read(normed, batch.num_rows))

        return read

    def follow(
        self,
        spans: Sequence[Span],
        hidden: np.ndarray,
        picks: Sequence[Pick],
        samples: Sequence[Sample],
    ) -> list[Sample]:
        """Keep the KV up with the model's Step, and add the guesses that its picks ask for."""
        drawn = {pick.row: index for index, pick in enumerate(picks) if pick.token_id is None}
        token_ids = {row: samples[index].token_id for row, index in drawn.items()}
        right, rows, chains, first = [], [], {}, 0
        for span in spans:
            last = _last_right_row(span, first, token_ids)
            right.append(span._replace(token_ids=span.token_ids[: last + 1 - first]))
            rows.append(hidden[first : last + 1])
            token_id = token_ids.get(last)
            if token_id is not None and (pick := picks[drawn[last]]).num_guesses:
                chains[drawn[last]] = Chain(right[-1], pick, token_id, hidden[last])
            first += len(span.token_ids)
        self._keep_up(right, self._hidden_rows.shift(right, rows))
        self._guess([*chains.values()])
        return [
            sample._replace(guesses=chains[index].guesses) if index in chains else sample
            for index, sample in enumerate(samples)
        ]

    def warm_up(self) -> None:
        """As `Kernels.warm_up_rows`. It writes to block 0, so the shard must be empty."""
        row = np.zeros(self._join.width, np.float32)
        for count in self._work.kernels.warm_up_rows(self._max_rows):
            self._keep_up([Span.into(0, count)], np.tile(row, (count, 1)))
            if count <= MAX_CHAINS:
                self._guess([Chain(Span.into(0, 1), Pick(0), 0, row) for _ in range(count)])

    def _keep_up(self, spans: Sequence[Span], earlier: np.ndarray) -> None:
        for index, some in enumerate(_in_batches(spans, self._max_rows)):
            self._load(some, earlier[index * self._max_rows :][: self._max_rows])
            self._run_up_to_kv()

    def _guess(self, chains: Sequence[Chain]) -> None:
        for start in range(0, len(chains), MAX_CHAINS):
            some = chains[start : start + MAX_CHAINS]
            spares = {chain: self._spare(index) for index, chain in enumerate(some)}
            while some:
                spans = [chain.span(spares[chain]) for chain in some]
                self._load(spans, np.stack([chain.hidden for chain in some]))
                self._run_layer()
                samples = self._logits.sample([c.pick_at(row) for row, c in enumerate(some)])
                for chain, row in zip(some, self._read_hidden()):
                    chain.hidden = row
                some = [chain for chain, sample in zip(some, samples) if chain.extend(sample)]

    def _spare(self, index: int) -> Capacity:
        return Capacity(*(first + index for first in self._first_spare))

    def _load(self, spans: Sequence[Span], earlier: np.ndarray) -> None:
        self.shard.load(spans)
        self._run_embedding()
        self._join.write(self._work, earlier)

    def _embedding(self) -> None:
        work, table, scale = self._work, self._weights.embedding, self._spec.embedding_scale
        work.kernels.embed(work.batch, table, scale, out=self._join.embedded(work))

    def _layer(self, stops_at_kv: bool = False) -> None:
        work, weights, (mixer,) = self._work, self._weights.layers[0], self._spec.mixers
        work.record_angles()
        for part in self._spec.parts(0):
            if stops_at_kv and part is mixer:
                mixer.record_states(work, weights, 0)
                return
            part.record(work, weights, 0)


def _last_right_row(span: Span, first: int, sampled: dict[int, int | None]) -> int:
    """The rows after it are a wrong draft, and those behind that."""
    following = enumerate(span.token_ids[1:], first)
    wrong = (row for row, token_id in following if sampled.get(row, token_id) != token_id)
    return next(wrong, first + len(span.token_ids) - 1)


def _in_batches(spans: Sequence[Span], max_rows: int) -> Iterator[list[Span]]:
    """All but the last have `max_rows` tokens, so a span may be cut."""
    batch, room = [], max_rows
    for span in spans:
        while len(span.token_ids) > room:
            if room:
                batch.append(span._replace(token_ids=span.token_ids[:room]))
                rest, slot = span.token_ids[room:], span.slots[1]
                span = span._replace(token_ids=rest, start=span.start + room, slots=(slot, slot))
            yield batch
            batch, room = [], max_rows
        batch.append(span)
        room -= len(span.token_ids)
    yield batch
