"""A pipeline's role: the main one, which decodes, the prefill side, or a draft model's."""

from typing import NamedTuple


class Role(NamedTuple):
    name: str  # of its thread, and in a StepRecord
    title: str  # begins a message about the whole pipeline
    stage_title: str  # and, with an index, one about a stage
    nodes_setting: str
    is_awaited: bool  # by requests. If not, it never gives up on a node.


MAIN = Role("main", "The pipeline", "Stage", "nodes", is_awaited=True)
PREFILL = Role("prefill", "The prefill side", "Prefill stage", "prefill_nodes", is_awaited=False)
DRAFT = Role("draft", "The draft model", "Draft stage", "draft_device", is_awaited=True)
