"""Reading lines, writing files atomically, and saving long jobs in resumable parts."""
