"""Run the value edits on Transformer Engine's attention."""
