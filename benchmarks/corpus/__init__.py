"""Other people's Triton kernels, read from their wheels: which the front end takes, and whether they run right."""
