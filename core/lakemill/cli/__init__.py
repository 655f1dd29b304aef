"""The `lakemill` command. Commands import their heavy dependencies when they run."""
