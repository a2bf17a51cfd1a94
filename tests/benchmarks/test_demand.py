"""The bytes and multiplications that the benchmarks credit a token with."""

import pytest
import transformers

from benchmarks.demand import demand_of
from stages.checkpoints.formats import open_model

pytestmark = pytest.mark.quick


def test_a_token_reads_the_matrices_that_transformers_has_and_only_its_own_experts(variant_folder):
    folder = variant_folder("mixtral")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config, checkpoint = model.config, open_model(str(folder)).checkpoint
    share = config.num_experts_per_tok / config.num_local_experts
    weights = sum(
        parameter.numel() * (share if "experts" in name else 1)
        for name, parameter in model.named_parameters()
        if parameter.ndim > 1 and "embed" not in name
    )
    assert demand_of(checkpoint, 1, 0, False) == pytest.approx((4 * weights, weights, 0))
    key = config.num_hidden_layers * 2 * config.hidden_size
    kv_bytes = 4 * key * config.num_key_value_heads / config.num_attention_heads
    expected = (4 * weights + 3 * kv_bytes, weights + 3 * key, 0)
    assert demand_of(checkpoint, 1, 3, False) == pytest.approx(expected)
