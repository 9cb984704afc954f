"""Start, connect and stop the ranks of a job."""
