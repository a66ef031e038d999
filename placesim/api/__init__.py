"""The public verbs, which join the stages. `load`, `inspect` and `simulate` are at this level."""
