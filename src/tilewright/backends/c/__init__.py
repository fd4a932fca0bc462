"""What the back ends that generate C or C++ share: a code writer, and every op's scalar form."""
