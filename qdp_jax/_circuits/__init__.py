"""Circuits, their schedule as steps of phases and Hadamard transforms, and their readout."""
