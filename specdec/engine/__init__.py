"""From text to results: what the API and the commands share."""
