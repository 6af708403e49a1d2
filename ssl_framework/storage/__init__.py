"""Files: where they are, how they are written safely, and what a checkpoint holds."""
