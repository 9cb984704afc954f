"""Train the arms of an A/B with paired seeds, score them and compare them."""
