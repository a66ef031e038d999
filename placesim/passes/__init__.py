"""Graph-to-graph passes and the analyses that they need. They know no vendor."""
