"""Define the parts that a family is made of: edit points, attention, MLP, config rules and tensors."""
