"""Core ML's Model Intermediate Language as text: `model.mil` and `analytics.mil`."""
