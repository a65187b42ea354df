"""The baselines that the engine is timed and checked against."""
