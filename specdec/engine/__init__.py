"""The long-lived engine: it schedules requests, decides how much to draft, and runs steps."""
