"""The books, shown: to people as a report, and to Prometheus as metrics."""
