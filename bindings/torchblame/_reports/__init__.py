"""`Report`, the exceptions, and where an exception keeps its report. Needs no torch to import."""
