"""How much of each update is parallel, layer by layer and head by head."""
