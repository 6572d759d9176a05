"""The hybrid reasoning network: integer neurons execute question programs about colliding objects."""
