"""A fault's severity is its largest relative error."""

# That of whatever has no finite error, such as a NaN or a crash. JSON has no infinity.
UNBOUNDED = 1e30
SEVERE = 1e-2
