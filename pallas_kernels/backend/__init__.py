"""How a kernel reaches a GPU."""
