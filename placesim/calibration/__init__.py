"""Timing small networks on the machine that runs placesim. docs/cpu.md gives the method."""
