"""For frameworks that own the training loop. Neither lets a callback resume in mid-epoch, so each module here also
reaches into its framework's loop, and is the only place that does."""
