"""Answers the calls of the extension, and annotates exceptions."""
