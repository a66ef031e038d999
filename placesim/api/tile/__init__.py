"""`tile`: layouts and tilings."""
