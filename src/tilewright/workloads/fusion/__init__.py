"""Makes one launch of a producer and its consumer, where that gives the same results and is faster."""
