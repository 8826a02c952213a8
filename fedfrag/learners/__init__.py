"""Model families, the one torch trainer, and the one prediction path."""
