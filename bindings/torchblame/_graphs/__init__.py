"""Keeps the graphs that Dynamo hands to a compiler, and runs them again op by op."""
