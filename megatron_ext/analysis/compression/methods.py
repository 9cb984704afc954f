"""List the paper's four compression methods."""

AWQ = "awq-4bit"
WANDA_BLOCKS = {"wanda-unstructured": None, "wanda-4of8": 8, "wanda-2of4": 4}
METHODS = (AWQ, *WANDA_BLOCKS)
