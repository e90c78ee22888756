"""Raw text to token shards, and shards to a resumable stream of pre-training examples."""
