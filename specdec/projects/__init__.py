"""Files and folders that stay translated: running again updates them, and keeps corrections."""
