"""Reading: find a job's files, settle the types of their columns, and keep their rows in chunks for Beam."""
