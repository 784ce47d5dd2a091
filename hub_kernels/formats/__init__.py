"""What is written down and compared: versions, archs, variants, file names, metadata, archives and the lock file."""
