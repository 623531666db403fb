"""``triolet bench``: reference workloads for any server that speaks OpenAI's chat API."""
