"""Other projects' own tests, run unedited under tilewright."""
