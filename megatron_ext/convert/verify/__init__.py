"""Check a conversion by running Megatron's own model beside the Hugging Face one."""
