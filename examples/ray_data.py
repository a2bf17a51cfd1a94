"""Answer a Parquet file's `prompt` column with two replicas, on a running Ray cluster.

python examples/ray_data.py MODEL /data/prompts.parquet /data/answers
"""

import sys

import ray

from stageline import Predictor, Sampling

model, in_path, out_path = sys.argv[1:]
ray.init(address="auto")
# The stages reserve the cores, so reading, writing and the replicas themselves ask for none.
prompts = ray.data.read_parquet(in_path, num_cpus=0)
answers = prompts.map_batches(
    Predictor,
    fn_constructor_kwargs={"model": model, "sampling": Sampling(max_tokens=64), "stages": 2},
    compute=ray.data.ActorPoolStrategy(size=2),
    batch_size=1024,
    batch_format="pyarrow",
    num_cpus=0,
)
answers.write_parquet(out_path, ray_remote_args={"num_cpus": 0})
