"""Our attention behind other libraries' interfaces."""
