"""Answer a Parquet file's `prompt` column with two replicas, on a running Ray cluster.

python examples/ray_data.py MODEL /data/prompts.parquet /data/answers
"""

import sys

import ray

from stageline import Predictor, Sampling

model, in_path, out_path = sys.argv[1:]
ray.init(address="auto")
prompts = ray.data.read_parquet(in_path)
answers = prompts.map_batches(
    Predictor,
    fn_constructor_kwargs={"model": model, "sampling": Sampling(max_tokens=64), "stages": 2},
    compute=ray.data.ActorPoolStrategy(size=2),
    batch_size=1024,
    batch_format="pyarrow",
    num_cpus=0,  # a replica only coordinates; its stages do the work
)
answers.write_parquet(out_path)
