"""Everything that touches Ray: the session, placement, the actors and the Serve application."""
