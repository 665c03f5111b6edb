"""Say where a stage is in its code, and which lines take its memory."""
