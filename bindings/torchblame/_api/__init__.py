"""The public functions. They validate their arguments, and call the layers below."""
