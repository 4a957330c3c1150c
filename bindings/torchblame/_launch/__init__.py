"""The command line. Nothing here imports torch before the program does."""
