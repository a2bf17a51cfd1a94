from tests.support.toy_mixer.mixer import add_fading, pool


class Operations:
    def __init__(self, kernels):
        self._kernels = kernels

    def pool(self, batches, runs, x, pages, out):
        arrays = [each.array for each in pages]

        def run():
            for row in range(batches[0].num_rows):
                positions, tables = zip(*(batch.place_of(row) for batch in batches))
                out[row] = pool(x[row], positions[0], tables, arrays[:2])
            for slots in arrays[2:]:
                add_fading(runs.each[: runs.count], x, slots, out)

        self._kernels.add_python(run)
