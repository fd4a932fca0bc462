"""What the back ends that generate C or C++ share: passes, a plan of the tiles, a writer and each op's scalar form."""
