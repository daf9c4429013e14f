"""A run's life: check, start or resume, iterate, measure, save and reopen."""
