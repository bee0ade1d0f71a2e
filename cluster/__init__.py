"""Wiring and the outside world: settings, HTTP, actors, batch jobs and the command line."""
