"""One stream with drafts against the same stream without. The tokens must be the same."""

from functools import partial

import typer

from benchmarks.rounds import Figures, compare
from stageline import Coordinator, Sampling

_CODE = """def load_orders(path, currency):
    orders = []
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            name, amount, unit = line.strip().split(";")
            if unit != currency:
                raise ValueError(f"Line {number} is in {unit}, not {currency}")
            orders.append({"name": name, "amount": float(amount)})
    orders.sort(key=lambda order: order["amount"], reverse=True)
    return orders
"""
TASKS = {
    "an edit that mostly copies": (
        f"Rename `path` to `source`. Reply with the code.\n\n{_CODE}",
        0,
    ),
    "a story": ("Write a story about a lighthouse keeper who finds a letter.", 0.8),
    "an explanation": ("Explain why the sea is salty.", 0),
}


def main(
    model: str, stages: int = 2, threads: int = 1, drafts: str = "ngram", rounds: int = 5
) -> None:
    replies: dict[str, list[int]] = {}

    def measure(llm: Coordinator, what: str) -> Figures:
        task, temperature = TASKS[what]
        sampling = Sampling(max_tokens=100, temperature=temperature, seed=1)
        done = llm.chat([{"role": "user", "content": task}], sampling)
        assert replies.setdefault(what, done.token_ids) == done.token_ids
        return {what: (len(done.token_ids) - 1) / done.decode_s}

    start = partial(Coordinator, model, stages=stages, threads=threads, device="cpu")
    with start(speculate=drafts) as ours, start(speculate="off") as plain:
        for what in TASKS:  # each by itself, so that a pair lies close together in time
            drafted, undrafted = (partial(measure, llm, what) for llm in (ours, plain))
            compare(("drafts", "none"), drafted, undrafted, rounds)
        status = ours.status()
        print(f"\n{status.accepted_tokens} of {status.drafted_tokens} drafts were right.")


if __name__ == "__main__":
    typer.run(main)
