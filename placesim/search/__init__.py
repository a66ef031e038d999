"""Searches for placements and tilings. They know no vendor."""
