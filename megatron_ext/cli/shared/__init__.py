"""Define the flags, the output and the progress display that several commands share."""
