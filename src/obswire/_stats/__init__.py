"""What `stats()` returns, and how it is printed and judged."""
