"""The families of rules, in the order in which reports show them."""

FAMILIES = ("boundary", "sync", "precision", "arithmetic", "cheat")
