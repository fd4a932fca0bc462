"""Warp specialisation for sm_90: one warp fetches tiles while others multiply them. `pipeline.py` is the way in."""
