"""From a recipe to a finished run: its settings, its folder, resuming and launching."""
