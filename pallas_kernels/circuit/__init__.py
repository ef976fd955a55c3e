"""Kernels that run a circuit's steps and measure Pauli products. In these files:

row       one state of the batch, or its angles
tile      a choice of the index's bits, which one program holds
block     a row's amplitudes at one setting of the bits that the tile does not hold
sheet     a block as a program keeps it in registers: a matrix of lines and columns
program   one of the GPU's groups of threads, which has one sheet
slot      one entry of a table: perhaps a transform, and then the phases of some terms
visit     loading a block, applying a table to it, and storing it
turn      an angle of 2π
"""
