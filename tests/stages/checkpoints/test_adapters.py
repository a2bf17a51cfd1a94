"""A LoRA adapter is never passed over in silence."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stages.checkpoints.formats import open_model
from tests.support.checks import refused
from tests.support.gguf_writer import write_gguf

pytestmark = pytest.mark.quick

LORA = {
    "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(4, 64),
    "base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight": torch.ones(64, 4),
}
PEFT = ("LoRA adapter", "'org/base'", "merge_and_unload")
GGUF = ("LoRA adapter", "org/base", "llama-export-lora")


def add_adapter(folder):
    config = {"peft_type": "LORA", "base_model_name_or_path": "org/base", "r": 4}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(LORA, folder / "adapter_model.safetensors")
    return folder


def write_gguf_adapter(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_base_model_repo_url(0, "https://huggingface.co/org/base")
    writer.add_tensor("blk.0.attn_q.weight.lora_a", np.ones((4, 64), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", ["", "adapter_model.safetensors", "adapter_config.json"])
@pytest.mark.parametrize("has_base", [False, True])
def test_an_adapter_is_refused_alone_and_beside_its_base(model, tmp_path, name, has_base):
    if has_base:
        shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    with refused(*PEFT):
        open_model(str(add_adapter(tmp_path) / name))


def test_an_adapter_in_a_pickle_is_called_an_adapter(tmp_path):
    (add_adapter(tmp_path) / "adapter_model.safetensors").rename(tmp_path / "adapter_model.bin")
    with refused(*PEFT):
        open_model(str(tmp_path))


def test_an_adapter_with_no_config_is_known_by_its_tensors(model, tmp_path):
    save_file(LORA, tmp_path / "tuned.safetensors")
    with refused("LoRA adapter", "does not name"):
        open_model(str(tmp_path / "tuned.safetensors"))
    weights = shutil.copytree(model, tmp_path / "together") / "model.safetensors"
    save_file(load_file(model / weights.name) | LORA, weights)
    with refused("LoRA adapter", "merge_and_unload"):
        open_model(str(weights.parent))


def test_a_model_that_is_named_opens_beside_an_adapter(model, tmp_path):
    folder = add_adapter(shutil.copytree(model, tmp_path / "m"))
    write_gguf(model, folder / "merged-Q8_0.gguf", "Q8_0")
    for name, file in (("/model.safetensors",) * 2, (":Q8_0", "/merged-Q8_0.gguf")):
        assert open_model(f"{folder}{name}").checkpoint.tensors["0.q"].path == f"{folder}{file}"


def test_a_merged_model_opens_though_the_adapters_config_was_left_there(model, tmp_path):
    folder = add_adapter(shutil.copytree(model, tmp_path / "m"))
    (folder / "adapter_model.safetensors").unlink()
    assert open_model(str(folder)).checkpoint.spec == open_model(str(model)).checkpoint.spec


def test_a_gguf_adapter_is_refused_alone_and_beside_its_base(model, tmp_path):
    adapter = write_gguf_adapter(tmp_path / "tuned-LoRA-F16.gguf")
    for path in (adapter, tmp_path):
        with refused(*GGUF):
            open_model(str(path))
    base = write_gguf(model, tmp_path / "base-Q4_K_M.gguf")
    with refused(*GGUF, "without the adapter"):
        open_model(str(tmp_path))
    assert open_model(str(base)).checkpoint.tensors["0.q"].path == str(base)
