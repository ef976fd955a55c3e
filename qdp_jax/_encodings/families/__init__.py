"""The three forms that every encoding maps onto, each with its plain-XLA and Pallas form."""
