"""The manual's commands, taken from its pages. Only the model is another."""

import re
import textwrap

from tests.support.checks import CHECKOUT

MODELS = re.compile(r"Qwen/Qwen3-8B|HuggingFaceTB/[\w-]+")


def read_page(name, model):
    return MODELS.sub(str(model), (CHECKOUT / name).read_text())


def blocks_under(title, page):
    section = page.split(f"# {title}\n")[1].split("\n#")[0]
    return [*map(textwrap.dedent, re.findall(r"(?:^    .*\n)+", section, re.MULTILINE))]
