"""What follows from a mask: the solver, the walk over tiles, and the tests of a tile."""
