"""Training scripts to read, copy and run. They ship with the package, because `goodput demo` runs them."""
