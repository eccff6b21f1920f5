"""Lines in, atomic files out, and long jobs that are saved in resumable parts."""
