"""A batch job for a running Ray cluster. The paths are those of the node that runs this script.

ray submit cluster.yaml examples/batch_job.py -- MODEL /data/in.jsonl /data/out.jsonl

docs/cluster.md has the command for `ray job submit`.
"""

import argparse
import sys

from stageline import Coordinator, Sampling, StagelineError, run_batch

parser = argparse.ArgumentParser(description="Answer each row of a file on a Ray cluster.")
parser.add_argument("model", metavar="MODEL")
parser.add_argument("in_path", metavar="IN")
parser.add_argument("out_path", metavar="OUT")
parser.add_argument("--stages", type=int)
parser.add_argument("--link-ports", help="A range that the firewall leaves open.")
args = parser.parse_args()

try:
    settings = {"stages": args.stages, "link_ports": args.link_ports}
    with Coordinator(args.model, address="auto", **settings) as llm:
        sampling = Sampling(max_tokens=256, temperature=0)
        run_batch(llm, args.in_path, args.out_path, sampling).raise_if_all_failed()
except StagelineError as error:
    sys.exit(f"error: {error}")
