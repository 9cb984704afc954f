"""Judge each arm against its baseline. The results are data, which `report` puts into words."""
