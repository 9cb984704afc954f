"""Turn a study into its report. `wording` has the sentences, and the others the tables, figures and JSON."""
