"""The error that compression makes in each layer, split along the update that it should have made."""
