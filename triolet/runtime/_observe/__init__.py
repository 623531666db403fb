"""What operators see: statistics, metrics and one log line for each request."""
