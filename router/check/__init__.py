"""`python -m router.check`: tests the router on a job's own devices and backend, and times it beside stock DDP."""
