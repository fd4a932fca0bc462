"""The pytest plug-in that runs a project's Triton tests without a GPU."""
