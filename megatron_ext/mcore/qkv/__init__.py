"""Choose how a layer gets from its QKV projection to attention, and run the fused way."""
