"""The loaders that take one source through the pipeline: cached, streaming, or from token shards."""
