"""What we ask of a Lightning trainer: where it is in its run, and what only its private names tell."""
