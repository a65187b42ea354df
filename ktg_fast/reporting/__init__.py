"""Pictures of graphs, and reports on jobs."""
