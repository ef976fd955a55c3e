"""Other frameworks' tensors, in and out."""
