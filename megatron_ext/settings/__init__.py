"""Classify Megatron's settings: which conflict with an edit or ZeRO, change the model, or block export."""
