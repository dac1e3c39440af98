"""Reports: their types and scores, the gate, merging, and every output format."""
