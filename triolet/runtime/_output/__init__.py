"""What a caller gets: tokens become text, which is cut at stop strings and sorted by its markup."""
