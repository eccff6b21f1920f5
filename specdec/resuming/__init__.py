"""Long runs that save their work in parts, so that they can resume and be shared out."""
