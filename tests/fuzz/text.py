"""Puts the text of programs together."""

import textwrap

# A report may give a line with the first mark as an operand's origin, and one with the second as
# the layer whose size an index exceeds.
ORIGIN, LIMIT = "  # <- origin", "  # <- limit"


def joined(*pieces):
    """Puts pieces of code one below the other, and leaves out those that are false."""
    return "\n".join(piece.strip("\n") for piece in pieces if piece)


def block(header, *pieces):
    return f"{header}\n{textwrap.indent(joined(*pieces), '    ')}"
