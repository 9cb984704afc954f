"""Measure perplexity while one part of an update is scaled, site by site."""
