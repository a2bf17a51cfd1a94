"""The links that carry Steps and KV between processes."""
