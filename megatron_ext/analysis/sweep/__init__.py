"""Perplexity as one part of an update is scaled, site by site."""
