"""Maps: many items on a few workers, whose values pass the gate together."""
