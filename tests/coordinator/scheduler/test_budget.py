"""Steps are sized from timings. These are made up, so no test here depends on the clock."""

import pytest

from coordinator.scheduler.budget import Budget
from coordinator.scheduler.step_size import StepSize
from stages.step import Span

pytestmark = pytest.mark.quick

GUESS = StepSize(3e-4, 1e-4, 1e-8, 1e-8, 1e-5)  # like a CPU
GPU = StepSize(0.02, 1e-4, 1e-4 / 32_000, 0, 0)


def seconds(rates, size):
    return sum(rate * count for rate, count in zip(rates, size))


def read_prompt(budget, rates, length):
    """Yields each chunk's size and time. The second stage is the slowest."""
    start = 0
    while start < length:
        most_s = budget.for_prompts(budget.cost(length, 0), 0, 0)
        count = max(4, *(n for n in range(0, 1025, 4) if budget.cost(n, start) <= most_s or not n))
        size = StepSize.of([Span([0] * count, start, ())], 0)
        time_s = seconds(rates, size)
        budget.learn(
            size, [time_s * (0.5 if i != 1 else 1) for i in range(budget.num_parallel)], 0, 1
        )
        start += count
        yield count, time_s


def test_a_guess_that_is_far_off_is_corrected_and_chunks_shrink_to_equal_times():
    budget = Budget(GUESS, 8)
    chunks = list(read_prompt(budget, GPU, 128_000))[40:]
    counts, times = zip(*(chunk for chunk in chunks if chunk[0] < 1024))  # below the largest size
    assert budget.costs.rates[:2] == pytest.approx(GPU[:2], rel=0.15)
    assert counts[-1] < 0.7 * counts[0] and max(times) < 1.15 * min(times)


def test_a_prompt_gets_less_of_a_step_beside_streams_and_all_of_it_with_a_fixed_chunk():
    budget = Budget(GUESS, 2)
    list(read_prompt(budget, GPU, 20_000))
    alone, beside_one, under_load = (budget.for_prompts(10, streams, 100) for streams in (0, 1, 50))
    assert alone > 3 * beside_one and beside_one < 5 * GPU.steps
    assert budget.for_prompts(0.1, 50, 100) < under_load / 2  # little to read is spread thinly
    assert Budget(GUESS, 2, is_chunk_fixed=True).for_prompts(10, 1, 100) == float("inf")


@pytest.mark.parametrize(
    ("rates", "links_s", "expected"), [(GPU, 0, 8), (GPU, 0.018, 9), (GUESS, 0, 9), (GUESS, 99, 17)]
)
def test_slow_links_and_cheap_steps_add_groups(rates, links_s, expected):
    budget, size = Budget(rates, 8), StepSize.of([Span([0], 10, ())] * 32, 32)
    budget.learn(size, [seconds(rates, size)] * 8, links_s, 256)
    assert budget.num_groups == expected
