"""Each protocol: from its requests to `Model`, and from `Delta` to its responses."""
