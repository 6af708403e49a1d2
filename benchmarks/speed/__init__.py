"""Our speed beside that of the peers. docs/performance.md has the results."""
