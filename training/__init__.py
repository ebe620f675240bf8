"""Training of the weights in `rotex_cli/features/backbone/weights`, on generated images only."""
