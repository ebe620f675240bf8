"""The implementation of each command, in a module or package named after it."""
