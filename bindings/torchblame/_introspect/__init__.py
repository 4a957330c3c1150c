"""Reads frames, modules and batches. Nothing here decides who is to blame."""
