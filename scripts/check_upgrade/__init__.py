"""Check a release of Megatron, DeepSpeed or transformers against all that dirgeo takes from it."""
