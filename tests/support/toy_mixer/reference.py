from stages.step import BLOCK_SIZE
from tests.support.toy_mixer.mixer import add_fading, pool


class Operations:
    def __init__(self, kernels):
        pass

    def pool(self, batches, runs, x, pages, out):
        x, out, arrays = x.numpy(), out.numpy(), [each.array.numpy() for each in pages]
        for (rows, recent), (_, pooled) in zip(*(batch.sequences for batch in batches)):
            tables = [(slots[::BLOCK_SIZE] // BLOCK_SIZE).tolist() for slots in (recent, pooled)]
            for row in range(rows.start, rows.stop):
                out[row] = pool(x[row], int(batches[0].positions[row]), tables, arrays[:2])
        for slots in arrays[2:]:
            add_fading(runs.each, x, slots, out)
