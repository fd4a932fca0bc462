"""Random workloads, compared with a NumPy model of their tasks in program order."""
