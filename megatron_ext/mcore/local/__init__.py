"""Run the edits on Megatron's local backend, with torch's fused attention."""
