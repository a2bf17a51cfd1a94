"""Files of batch jobs."""

import json

from stageline import Sampling

GREEDY = Sampling(max_tokens=4, temperature=0, ignore_eos=True)


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def read(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["line"])


def asked(text):
    return [{"role": "user", "content": text}]
