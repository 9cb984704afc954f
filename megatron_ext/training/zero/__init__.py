"""DeepSpeed's ZeRO engine inside Megatron's loop. DeepSpeed is imported only by a run that uses it."""
