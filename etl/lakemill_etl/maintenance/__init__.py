"""Looking after the tables: health checks, and expiring what nothing needs."""
