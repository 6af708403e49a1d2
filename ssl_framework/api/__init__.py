"""One function for each command. The command line takes its flags and help from their signatures and docstrings."""
