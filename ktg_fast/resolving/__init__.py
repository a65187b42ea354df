"""From what a caller asked for to a `Job`: resolved, checked and immutable. Nothing here trains."""
