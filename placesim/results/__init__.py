"""The records that the verbs return, and the roll-up of a run into them."""
