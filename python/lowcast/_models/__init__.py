"""What lowcast knows of model families and their loaders."""
