"""Searching for graphs with Optuna. Its modules load on demand: reading a search's standings needs no torch."""
