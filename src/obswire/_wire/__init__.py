"""The wire format: from a value to one Arrow buffer, and back to views of that buffer."""
