"""Runs on a cluster's head: keeps 16 seeded streams going, and checks each against one stage.

Each line on stdin is evaluated, and its value is printed as JSON.
"""

import dataclasses
import json
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler

from stageline import Coordinator, Sampling
from tests.support.stand_ins import loading_held, slow, start_with

REQUESTS = [
    (list(range(i, 40 + 2 * i)), Sampling(max_tokens=16, seed=i, logprobs=True, ignore_eos=True))
    for i in range(16)
]


def main(model):
    with Coordinator(model) as alone:
        expected = [(c.token_ids, c.logprobs) for c in alone.generate_batch(*zip(*REQUESTS))]
    stand_in = loading_held(slow(lambda index, step: 0.02))
    llm = start_with(stand_in, model, address="auto", layers=[2, 3, 2])
    outcomes, drains = [], []
    logging.getLogger("stageline").addHandler(log := BufferingHandler(10_000))

    def keep_streaming(index):
        while all(outcome == "same" for outcome in outcomes):
            try:
                deltas = list(llm.stream(*REQUESTS[index]))
                got = [d.token_ids[0] for d in deltas], [d.logprobs[0] for d in deltas]
                outcomes.append("same" if got == expected[index] else "different")
            except Exception as error:
                outcomes.append(str(error))

    def report():
        status = dataclasses.asdict(llm.status())
        return status | {"outcomes": sorted(set(outcomes)), "num_done": len(outcomes)}

    def set_node_timeout(seconds):
        deployment = llm._runner.deployment
        deployment.settings = deployment.settings.replace(node_timeout_s=seconds)

    def keep_copies():
        deployment = llm._runner.deployment
        deployment.settings = deployment.settings.replace(kv_copies=2)
        llm._runner.renew()

    def begin_drain(node):
        drains.append(ThreadPoolExecutor(1).submit(llm.drain, node))

    def drain_error():
        return str(drains.pop().exception() or "")

    for index in range(len(REQUESTS)):
        threading.Thread(target=keep_streaming, args=(index,), daemon=True).start()
    names = {"llm": llm, "report": report, "set_node_timeout": set_node_timeout, "pid": os.getpid()}
    names |= {"begin_drain": begin_drain, "drain_error": drain_error, "keep_copies": keep_copies}
    names |= {"warnings": lambda: [record.getMessage() for record in log.buffer]}
    for line in sys.stdin:
        print(json.dumps(eval(line, names), default=list), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
