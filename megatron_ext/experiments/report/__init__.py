"""Turn a study into its report. `wording` has the sentences. Other modules make tables, figures and JSON."""
