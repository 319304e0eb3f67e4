"""Reading text, tokenizing it, and cutting it into batches."""
