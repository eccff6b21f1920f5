"""Reading lines, and writing files atomically."""
