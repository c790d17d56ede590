"""How a value is nested: `TreeSpec`, the registries of containers and leaves, paths and dtypes."""
