"""Find a stage's heavy libraries, and import them once in a template that workers are forked from."""
