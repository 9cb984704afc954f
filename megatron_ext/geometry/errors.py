class DirgeoError(ValueError):
    """A mistake that the user can mend. Its message names the cause and the remedy, in a line or two."""
