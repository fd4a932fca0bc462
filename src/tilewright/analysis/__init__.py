"""What the compiler knows about a kernel. Nothing here rewrites, and what is not proved is not claimed."""
