"""Our speed beside that of the peers. docs/results.md has the results."""
