"""A call of TT-NN as plain data, and TT-NN's assertions on it. No planner is imported here."""
