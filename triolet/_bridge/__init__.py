"""All that `triolet.asyncio` and `triolet.sync` share. They add only their own way to wait."""
