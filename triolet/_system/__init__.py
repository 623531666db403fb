"""What the operating system says about this process, and what is asked of it."""
