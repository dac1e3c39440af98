"""The mutation engine. A rule is a structural pattern, matched on one kind of tree for every language."""
