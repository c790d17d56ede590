"""The `obswire` command. It may import any other package, and none may import it."""
