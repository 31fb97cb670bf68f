"""Where tokens are kept: cache entries and shard files, and the digests that identify them."""
