"""What a user asks for: a scenario, and the chip as it sets it up."""
