"""Scripts for those who work on goodput. None is installed."""
