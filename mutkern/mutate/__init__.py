"""The rule engine: rules are structural patterns, matched on one kind of tree for every language."""
