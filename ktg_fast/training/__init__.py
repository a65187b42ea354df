"""Training graphs: schedules, teachers and stages, checkpoints, and what a finished run gives."""
