"""The steps of a run. Each takes values and returns one; `pipeline.py` has their order."""
