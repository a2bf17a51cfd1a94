"""The cuda sampler's logits edit, and its agreement with the other samplers at the edge."""

import pytest

from tests.cuda.on_device.operations import FAST, REFERENCE, normal
from tests.stages.kernels.test_kernels import (
    assert_a_uniform_of_zero_passes_over_vanishing_weights,
    sample,
)
from tests.support.logits_edits import assert_same_samples, edited_picks


@pytest.mark.parametrize("size", [301, 5000])
def test_logits_edit(size):
    logits, picks = (normal(size) * 3).round(1), edited_picks(size, seed=size)
    assert_same_samples(*(sample(kernels, logits, picks) for kernels in (FAST, REFERENCE)))


def test_a_uniform_of_zero_passes_over_vanishing_weights():
    assert_a_uniform_of_zero_passes_over_vanishing_weights(FAST)
