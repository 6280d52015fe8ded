"""Tools that measure and report: doctor, explain, audit, bench and profile."""
