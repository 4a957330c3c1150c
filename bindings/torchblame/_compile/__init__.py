"""Carries checks and callbacks through compiled and exported graphs."""
