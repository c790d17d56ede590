"""Private memory and copying; and how much of a node's memory is safe to take."""
