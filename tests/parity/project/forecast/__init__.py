"""A small project as users write one. test_project.py runs it with and without vacate."""
