"""Judges the accounts that the ranks of a stalled job have given. Nothing here needs torch."""
