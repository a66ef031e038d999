"""`validate`, `fit` and `calibrate`, which hold the model to measurements."""
