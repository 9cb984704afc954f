"""Turn the findings of an analysis into a page, figures and JSON. Every report goes through here."""
