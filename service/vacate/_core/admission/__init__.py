"""Admission: wait for a lease on devices, and work out the budget that it asks for."""
