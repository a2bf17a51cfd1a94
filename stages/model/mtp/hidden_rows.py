"""The model's hidden row before a span's first token, which an earlier Step has computed."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from stages.kernels.interface import Pages
from stages.step import BLOCK_SIZE, Span

NUM_RECENT = 256  # far more than the spans that can leave while a wrong draft is on its way


class HiddenRows:
    """Each block's page has the row of its latest position, followed by the position after that.

    So the row goes wherever the block goes: into the cache, the store, a file or a hand-off. Only
    a wrong draft goes back within a block, and the rows that were replaced lately are kept for it.
    """

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._recent: OrderedDict[tuple[int, float], np.ndarray] = OrderedDict()

    def shift(self, spans: Sequence[Span], hidden: Sequence[np.ndarray]) -> np.ndarray:
        """Take each span's own rows, and return for every token the row of the one before."""
        blocks = [span.blocks[max(0, span.start - 1) // BLOCK_SIZE] for span in spans]
        pages, shifted = self._pages.read(blocks), []
        for span, block, page, own in zip(spans, blocks, pages, hidden):
            shifted += [self._row_before(span.start, block, page)[None], own[:-1]]
        self._keep(spans, hidden)
        return np.concatenate(shifted)

    def _row_before(self, position: int, block: int, page: np.ndarray) -> np.ndarray:
        """Behind a wrong draft there may be none, and any row will do."""
        row, following = page[:-1], float(page[-1])
        if position == 0:
            return np.zeros_like(row)
        if position % BLOCK_SIZE:  # the span will replace it
            self._recent[block, following] = row
            self._recent.move_to_end((block, following))
            if len(self._recent) > NUM_RECENT:
                self._recent.popitem(last=False)
        return row if following == position else self._recent.get((block, position), row)

    def _keep(self, spans: Sequence[Span], hidden: Sequence[np.ndarray]) -> None:
        latest = {}  # by block, which padding uses more than once
        for span, own in zip(spans, hidden):
            stop = span.start + len(own)
            for index in range(span.start // BLOCK_SIZE, (stop - 1) // BLOCK_SIZE + 1):
                following = min(stop, (index + 1) * BLOCK_SIZE)
                latest[span.blocks[index]] = (own[following - 1 - span.start], following)
        pages = np.empty((len(latest), hidden[0].shape[1] + 1), np.float32)
        for page, (row, following) in zip(pages, latest.values()):
            page[:-1], page[-1] = row, following
        self._pages.write([*latest], pages)
