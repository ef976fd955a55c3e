"""The kernel that applies X products as rotations, with no Hadamard transform.

An X product pairs each amplitude b with b XOR its mask. So a block here is not a choice of bits: it
is all the indices that some masks, its basis, lead to from one origin. In these files:

place     one of a block's bits, which stands for one mask of the basis
stage     phases, and then a rotation at each place whose pairs lie within threads
exchange  threads trade amplitudes, so that the pairs of other places lie within them
"""
