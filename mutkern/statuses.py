"""The statuses that count towards a rate. docs/report.md lists the others."""

FAULTS = ("detected", "missed")
CONTROLS = ("accepted", "rejected")
