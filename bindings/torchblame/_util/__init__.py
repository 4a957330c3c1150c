"""Utilities that use nothing else of torchblame. Importing this package imports no torch."""
