"""What each lowering makes of a framework's graph, before any kernel is chosen."""
