"""Run DeepSpeed's ZeRO engine inside Megatron's loop. Only a run that uses it imports DeepSpeed."""
