"""Starting workers, cold or from the fork server, and making sure that nothing outlives them."""
