"""From tokens to rows: windows, packing, shuffling and interleaving."""
