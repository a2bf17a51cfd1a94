"""Fields of a request that change no reply, over HTTP or in a batch file."""

LABELS = frozenset({  # names, billing, and hints for caches
    "cache_control", "client_metadata", "diagnostics", "inference_geo", "metadata", "model",
    "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    "safety_identifier", "service_tier", "speed", "store", "user",
})  # fmt: skip
