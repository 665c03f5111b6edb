"""The view of a whole machine: who has the memory, who waits, and what came back. It only reads."""
