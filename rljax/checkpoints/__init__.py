"""What is kept on disk or in a bucket: models, checkpoints, run folders and exports."""
