"""Settings from YAML."""

import pytest

from stageline import Settings
from tests.support.checks import refused

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it_is_read_and_keywords_win(tmp_path, encoding):
    text = "---\r\nKV-Tokens: 64\r\nprefix_cache: off\r\nrevision: no\r\nstages: 3\r\n"
    (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
    expected = Settings(kv_tokens=64, prefix_cache=False, revision="no", stages=2)
    assert Settings.from_yaml(tmp_path / "c.yaml", stages=2) == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("stagse: 2", "Did you mean 'stages'?"),
        ("Chunk: 9", "already set on line 1"),
        ("\tstages: 2", "tab"),
        ("stages: 0", "stages='0' is invalid"),
        ("context: 8.000", "no thousands separator"),
        ("kv_tokens: 8,000", "no thousands separator"),
        ("rope_theta: 500.000", "no thousands separator"),
        ("memory: 1,5GiB", "write 1.5GiB"),
        ("memory: 1536,5MiB", "write 1.5GiB"),
        ("prefill_memory: [1,500MiB]", "a comma comes between stages"),
        ("chat_template: {{ x }}", "put quotes"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, line, cause):
    (tmp_path / "c.yaml").write_text(f"chunk: 8\n{line}\n")
    with refused("c.yaml, line 2", cause):
        Settings.from_yaml(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("speculate: no", {"speculate": "off"}),
        ("speculate: Yes", {"speculate": "ngram"}),
        ('chat_template: "{{ x }}:\xa0 "', {"chat_template": "{{ x }}:\xa0 "}),
        ("memory: 1.5GiB,2GiB", {"memory": (3 << 29, 2 << 30)}),
        ("layers: 100,200", {"layers": (100, 200)}),
        ("chunk:\xa08\r\ndtype:\xa0float32\r\n\x1a", {"chunk": 8, "dtype": "float32"}),
        ("revision: 0123", {"revision": "0123"}),
        ("stage_timeout_s: 2.500", {"stage_timeout_s": 2.5}),
    ],
)
def test_a_value_means_what_was_written(tmp_path, line, expected):
    (tmp_path / "c.yaml").write_text(line, "utf-8")
    assert Settings.from_yaml(tmp_path / "c.yaml").model_dump(exclude_unset=True) == expected
