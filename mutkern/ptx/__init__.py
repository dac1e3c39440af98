"""PTX, the one compiled form that both devices run: a parser, and passes over its result."""
