"""The stages that measure time and memory."""
