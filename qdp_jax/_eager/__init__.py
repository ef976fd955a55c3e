"""`encode`: from data wherever it is to checked states on a device."""
