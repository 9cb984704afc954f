"""The stages that compare results and gradients with a reference."""
