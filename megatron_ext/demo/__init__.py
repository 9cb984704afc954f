"""Train, export, score and compare three tiny models: the whole product on two cores."""
